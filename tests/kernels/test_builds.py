"""The C under sanitizers, and on CPUs that this machine is not."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from atom_plugin.errors import AtomError
from atom_plugin.kernels.cpu import abi
from atom_plugin.kernels.cpu.backend import CpuBackend
from tests.kernels.backends import SOURCES, build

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


def test_each_field_lies_where_the_c_has_it(tmp_path):
    """The check at load compares only sizes."""
    structures = [each for each in vars(abi).values() if hasattr(each, "_fields_")]
    claims = [
        f'_Static_assert(offsetof({each.__name__}, {name}) == {getattr(each, name).offset}, "");'
        for each in structures
        for name, _ in each._fields_
    ]
    assert len(claims) > 100
    (tmp_path / "claims.c").write_text(
        "\n".join(["#include <stddef.h>", '#include "abi.h"', *claims])
    )
    headers = Path(abi.__file__).with_name("csrc")
    subprocess.run(["gcc", "-fsyntax-only", "-I", headers, tmp_path / "claims.c"], check=True)


def test_a_library_of_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(abi, "Step", abi.Rows)
    with pytest.raises(AtomError, match="from another version"):
        CpuBackend()


def test_a_misspelt_field_is_an_error():
    with pytest.raises(AttributeError, match="strides"):
        abi.Rows(strides=1)


@pytest.mark.slow
def test_under_address_sanitizer():
    library = build("-O1", "-DEMULATE_BF16", "-fsanitize=address")
    # Without C++'s runtime beside it, it stops at the first exception that an import throws.
    asked = (["gcc", f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so"))
    runtime = " ".join(subprocess.check_output(each, text=True).strip() for each in asked)
    run_tests_on(
        library,
        "not fork",
        HERE / "test_ranks.py",
        LD_PRELOAD=runtime,
        ASAN_OPTIONS="detect_leaks=0",
    )


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_pool_and_the_collectives_under_thread_sanitizer(tmp_path, ranks):
    library, program = build("-O0", "-fsanitize=thread"), tmp_path / "races"
    command = ["gcc", "-fsanitize=thread", "-O1", "-I", SOURCES, HERE / "races.c", "-o", program]
    subprocess.run(command, check=True)
    copies = [shutil.copy(library, tmp_path / f"{rank}.so") for rank in range(ranks)]
    run = subprocess.run([program, *copies], text=True, capture_output=True)
    assert run.returncode == 0, run.stdout + run.stderr[:6000]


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
