"""AITER on the emulated GPU: its own Python, Triton kernels, launchers and assembly."""
