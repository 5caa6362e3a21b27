"""Runs the tests in emulator/, in a process for each GPU and each release of AITER."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.ahead_of_time import ARCHITECTURES

FOLDER = Path(__file__).with_name("emulator")


def needs(variable, project):
    reason = f"{variable} does not name a checkout of {project}: see docs/emulator.md"
    return pytest.mark.skipif(not os.environ.get(variable), reason=reason)


pytestmark = [pytest.mark.slow, needs("TINYGRAD_CHECKOUT", "tinygrad")]


def run(arch, *arguments, **variables):
    env = os.environ | {"EMULATED_GPU": arch, "TRITON_INTERPRET": "0", **variables}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", FOLDER, *arguments]
    assert subprocess.run(command, env=env).returncode == 0


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_our_kernels_and_those_of_pypis_aiter(arch):
    run(arch, AITER_CHECKOUT="")


@needs("AITER_CHECKOUT", "AITER")
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_newer_aiter(arch):
    run(arch, *(f"--ignore={FOLDER}/test_{name}.py" for name in ("triton", "machine", "coverage")))
