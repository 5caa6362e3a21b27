"""The builds of the `cpu` back end that this machine can run."""

import functools
import hashlib
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import atom_plugin.kernels.cpu
from atom_plugin.errors import AtomError
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.settings import ISAS

SOURCES = Path(atom_plugin.kernels.cpu.__file__).with_name("csrc")
# Set by the tests that run the others again on a build of their own.
LIBRARY = os.environ.get("KERNEL_TEST_LIBRARY")


def build(*flags, compiler="gcc", program=None, pool=SOURCES / "pool.c"):
    """The kernels as a shared library, or linked into `program`. Cached by content."""
    kernels = sorted(path for path in SOURCES.glob("*.c") if path.name != "pool.c")
    sources = [*kernels, pool, *([program] if program else [])]
    flags = [*(SOURCES / "compile_flags.txt").read_text().split(), "-fPIC", f"-I{SOURCES}", *flags]
    content = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.h")))

    def cached(command, key):
        digest = hashlib.sha256(repr(command).encode() + key).hexdigest()[:16]
        target = Path(tempfile.gettempdir(), f"atom-kernels-{os.getuid()}", digest)
        if not target.exists():
            target.parent.mkdir(exist_ok=True, mode=0o700)
            partial = target.with_suffix(f".{os.getpid()}")
            subprocess.run([compiler, *command[1:], "-o", partial], check=True)
            partial.rename(target)
        return str(target)

    def compiled(source):
        strict = ["-Wall", "-Wextra", "-Werror"]
        return cached([compiler, *flags, *strict, "-c", source], content + source.read_bytes())

    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        objects = list(compilers.map(compiled, sources))
    return cached([compiler, *flags, *objects, "-static" if program else "-shared", "-lm"], b"")


def _has(isa):
    try:
        return bool(CpuBackend(isa, LIBRARY))
    except AtomError:
        return False


# Where AVX-512 lacks BF16, that tier runs with its one special instruction emulated.
CPU_TIERS = [isa for isa in ISAS if _has(isa.removesuffix("_bf16"))]


@functools.cache
def cpu_backend(isa):
    if LIBRARY or _has(isa):
        return CpuBackend(isa, LIBRARY)
    return CpuBackend(isa, build("-DEMULATE_BF16"))
