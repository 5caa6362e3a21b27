"""The C under AddressSanitizer, and on CPUs that this machine is not."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.backends import build

HERE = Path(__file__).parent


def run_tests_on(library, selected, *others, **env):
    tests = [HERE / "test_ops.py", HERE / "test_cpu.py", *others, "-k", selected]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-qxs", "-p", "no:cacheprovider", *tests],
        env=os.environ | env | {"KERNEL_TEST_LIBRARY": library},
        text=True,
        capture_output=True,
    )
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[:6000]


def test_under_address_sanitizer():
    library = build("-O1", "-DEMULATE_BF16", "-fsanitize=address")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    run_tests_on(library, "not fork", LD_PRELOAD=runtime, ASAN_OPTIONS="detect_leaks=0")


@pytest.mark.slow
def test_sixteen_lanes_in_emulation():
    library = build(
        "-O1", "-Wno-psabi", "-D_GNU_SOURCE=", "-include", str(HERE / "emulated_avx512.h")
    )
    run_tests_on(library, "avx512", HERE.parent / "quantised/test_codes.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    "compiler, emulator, isa",
    [
        ("x86_64-linux-gnu-gcc", "qemu-x86_64 -cpu EPYC-Rome", "avx2"),
        ("x86_64-linux-gnu-gcc", "qemu-x86_64 -cpu Nehalem", "portable"),
        ("aarch64-linux-gnu-gcc", "qemu-aarch64", "portable"),
    ],
)
def test_on_an_emulated_cpu(compiler, emulator, isa):
    program = build(compiler=compiler, program=HERE / "foreign_cpu.c")
    run = subprocess.run([*emulator.split(), program], text=True, capture_output=True)
    assert (run.returncode, run.stdout.strip()) == (0, isa)
