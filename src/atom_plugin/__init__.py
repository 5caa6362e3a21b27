"""Models, kernels and a scheduler for vLLM and SGLang.

Every module is private. The public surface is the flags, variables and metrics in docs/settings.md.
"""
