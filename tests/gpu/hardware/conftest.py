"""These tests need a process of their own, one in which Triton is not interpreted."""

import os

import pytest

from atom_plugin.kernels.gpu import Gpu, torch_has_gpu
from atom_plugin.kernels.triton.backend import TritonBackend
from atom_plugin.kernels.verify.checked import CheckedBackend

if not os.environ.get("REAL_GPU"):
    collect_ignore_glob = ["*"]
elif not torch_has_gpu():
    raise pytest.UsageError("REAL_GPU is set, and torch finds no GPU")


@pytest.fixture
def gpu():
    return Gpu.current()


@pytest.fixture
def checked(gpu):
    """As a server has it under ATOM_BACKEND=triton: a failed self-check is an error."""
    backend = CheckedBackend([TritonBackend(gpu)], gpu, forced=True)
    yield backend
    assert {choice.backend.name for choice in backend.choices.values()} == {"triton"}
