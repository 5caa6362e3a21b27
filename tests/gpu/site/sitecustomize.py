"""Python imports this in every process of a test server that has this folder on its path."""

import os

from tests.gpu import aiter_bypass, interpreter

interpreter.install()
if os.environ["ATOM_BACKEND"] == "aiter":
    aiter_bypass.install()
if os.environ.get("TEST_GPU_RUNNER") == "vllm":
    from atom_plugin.hosts.vllm import plugin

    plugin.platform = lambda: "tests.gpu.vllm_runner.platform.InterpretedPlatform"
if os.environ.get("TEST_GPU_RUNNER") == "sglang":
    from tests.gpu.sglang_runner import machine

    machine.install()
