"""These tests need a process of their own for each GPU, one in which Triton is not interpreted."""

import os

import pytest
import torch

from atom_plugin.kernels.gpu import Gpu
from tests.gpu.emulator.library import release

ARCH = os.environ.get("EMULATED_GPU")
COMPUTE_UNITS = {"gfx942": 304, "gfx950": 256, "gfx1201": 64}

if not ARCH:
    collect_ignore_glob = ["*"]  # tests/gpu/test_emulator.py starts them
elif ARCH not in COMPUTE_UNITS:
    raise pytest.UsageError(f"EMULATED_GPU={ARCH} is none of {', '.join(COMPUTE_UNITS)}")
elif not os.environ.get("TINYGRAD_CHECKOUT"):
    raise pytest.UsageError("EMULATED_GPU needs TINYGRAD_CHECKOUT: see docs/emulator.md")
else:
    from tests.gpu.emulator import triton_launcher

    triton_launcher.install(ARCH)


@pytest.fixture
def gpu():
    return Gpu(torch.device("cpu"), ARCH, COMPUTE_UNITS[ARCH])


@pytest.fixture
def aiter(gpu):
    """The AITER back end."""
    from atom_plugin.kernels.aiter.backend import AiterBackend
    from tests.gpu.emulator.library import package

    if gpu.arch == "gfx1201" and not release.IS_CHECKOUT:
        pytest.skip("PyPI's AITER cannot be imported on gfx1201")
    package.install(gpu)
    return AiterBackend(gpu)


@pytest.fixture
def checkout():
    if not release.IS_CHECKOUT:
        pytest.skip("AITER_CHECKOUT does not name a checkout of AITER")


@pytest.fixture
def ran():
    """Says whether a kernel with that in its name has executed during the test."""
    from tests.gpu.emulator.machine.kernel import executed

    before = executed.copy()
    return lambda part: any(part in name for name in executed - before)


def pytest_collection_modifyitems(config, items):
    def applies(item):
        return all(ARCH in mark.args for mark in item.iter_markers("only_on"))

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = sorted(filter(applies, items), key=lambda item: item.path.name == "test_coverage.py")


def pytest_terminal_summary(terminalreporter):
    if ARCH:
        from tests.gpu.emulator.machine.kernel import executed

        terminalreporter.section(f"wave instructions executed on {ARCH}")
        for name, count in sorted(executed.items()):
            terminalreporter.line(f"{count:>15,} {name}")


def pytest_configure(config):
    config.addinivalue_line("markers", "only_on(*architectures): the others have no such kernel")
