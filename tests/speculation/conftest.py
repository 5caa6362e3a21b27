import pytest

from atom_plugin.kernels.cpu.backend import CpuBackend


@pytest.fixture
def cpu(monkeypatch):
    """A small random model is all overhead, so no draft would pay."""
    monkeypatch.setenv("ATOM_DRAFTS", "fixed")
    return CpuBackend()
