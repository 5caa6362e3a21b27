"""Builds the emulator's C, and keeps what is compiled between runs."""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import cffi

SOURCES = Path(__file__).with_name("csrc")
CACHE = Path(tempfile.gettempdir(), f"atom-emulator-{os.getuid()}")
# tinygrad writes a fused multiply-add as a product and a sum, which must be fused again.
CLANG = ["clang", "-O3", "-march=native", "-ffp-contract=fast", "-fno-strict-aliasing", "-fwrapv"]


def cached_folder(name, *contents):
    """A folder for what is made from these bytes."""
    CACHE.mkdir(exist_ok=True, mode=0o700)
    folder = CACHE / f"{name}-{hashlib.sha256(b''.join(contents)).hexdigest()[:16]}"
    folder.mkdir(exist_ok=True)
    return folder


def shared_library(target, command, source=None):
    if not target.exists():
        partial = target.with_suffix(f".{os.getpid()}")
        command = [*command, "-shared", "-fPIC", "-o", partial]
        subprocess.run(command, input=source, text=True, check=True)
        partial.rename(target)
    return str(target)


def _build():
    folder = cached_folder("machine", *(path.read_bytes() for path in sorted(SOURCES.iterdir())))
    command = [*CLANG, "-Wall", "-Werror", *sorted(SOURCES.glob("*.c")), "-lm"]
    return shared_library(folder / "machine.so", command)


ffi = cffi.FFI()
ffi.cdef((SOURCES / "abi.h").read_text())
lib = ffi.dlopen(_build())


def address_of(pointer):
    return int(ffi.cast("uintptr_t", pointer))
