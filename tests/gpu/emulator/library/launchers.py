"""Builds a checkout's own C++ launchers, which choose an assembly kernel and pack its arguments."""

import contextlib
import ctypes
import functools
import importlib
import json
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import torch
import triton

from tests.gpu.ahead_of_time import ARCHITECTURES
from tests.gpu.emulator.library import release
from tests.gpu.emulator.machine import native
from tests.gpu.emulator.machine.kernel import Kernel

_HERE = Path(__file__).parent
_COMPILER = ["g++", "-std=c++20", "-w", "-D__HIP_PLATFORM_AMD__", "-DENABLE_CK=0", "-DFAV3_ON=1"]
_COMPILER += [f"-I{Path(triton.__file__).parent}/backends/amd/include"]
_LAUNCH = ctypes.CFUNCTYPE(
    None,
    ctypes.c_void_p,
    ctypes.c_char_p,
    ctypes.POINTER(ctypes.c_uint),
    ctypes.c_void_p,
    ctypes.c_size_t,
)


def sources():
    """Of what is built."""
    theirs = "csrc/py_itfs_cu/*.cu", "csrc/cpp_itfs/mha_*", "csrc/include/*.h", "hsa/**/*.csv"
    paths = sorted(path for pattern in theirs for path in release.NATIVE.glob(pattern))
    paths += sorted([*_HERE.glob("*.cpp"), *_HERE.glob("*.h")])
    return [os.environ["GPU_ARCHS"].encode(), *(path.read_bytes() for path in paths)]


def call(gpu, module, name, declared, arguments):
    with launching(gpu, [each for each in arguments if isinstance(each, torch.Tensor)]):
        return _caller(module, name, declared)(*arguments)


@contextlib.contextmanager
def launching(gpu, tensors):
    """Runs the launches afterwards, since a fault could not be raised through their C++."""
    runtime, launches = _runtime(gpu), []

    @_LAUNCH
    def record(binary, kernel, sizes, packed, size):
        launches.append((binary, kernel.decode(), sizes[:7], ctypes.string_at(packed, size)))

    ctypes.c_void_p.in_dll(runtime, "emulated_launch").value = ctypes.cast(
        record, ctypes.c_void_p
    ).value
    yield
    for binary, kernel, (*sizes, lds_bytes), packed in launches:
        _kernel(gpu.arch, binary, kernel).launch(
            sizes[:3], sizes[3:], packed, tensors, lds_bytes, is_assembly=True
        )


@functools.cache
def _kernel(arch, binary, name):
    table, size, count = struct.unpack("<40xQ10xHH", ctypes.string_at(binary, 62))
    return Kernel(arch, ctypes.string_at(binary, table + size * count), name)  # the table is last


def _folder():
    return Path(os.environ["AITER_JIT_DIR"])


@functools.cache
def _runtime(gpu):
    path = native.shared_library(
        _folder() / "hip_runtime.so", [*_COMPILER, _HERE / "hip_runtime.cpp"]
    )
    runtime = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    (ctypes.c_char * 16).in_dll(runtime, "emulated_arch").value = gpu.arch.encode()
    ctypes.c_int.in_dll(runtime, "emulated_units").value = gpu.compute_units
    ctypes.c_int.in_dll(runtime, "emulated_lds_bytes").value = ARCHITECTURES[gpu.arch][1]
    return runtime


@functools.cache
def _caller(module, name, declared):
    core, dtypes = map(importlib.import_module, ["aiter.jit.core", "aiter.utility.dtypes"])
    recipe = json.loads((release.ROOT / "aiter/jit/optCompilerConfig.json").read_text())[module]
    tables = re.findall(r"codegen.py -m (\w+)", str(recipe["blob_gen_cmd"]))
    files = re.findall(r"py_itfs_cu/\w+\.cu", str(recipe["srcs"]))
    build(module, tables, [release.NATIVE / "csrc" / file for file in files])
    core._needs_arch_rebuild = lambda module: False
    dtypes.torch_to_aiter = functools.partial(_on_the_gpu, dtypes.torch_to_aiter)
    return core._ctypes_call(declared, name, module)


def _on_the_gpu(describe, tensor):
    described = describe(tensor)
    described.device_id = 0
    return described


def build(module, tables, files):
    """`tables` name the lists of kernels that it chooses from."""
    folder, target = _folder(), _folder() / f"{module}.so"
    if target.exists():
        return target
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    for table in tables:
        command = [release.NATIVE / "hsa/codegen.py", "-m", table, "--output_dir", folder]
        subprocess.run([sys.executable, *command], env=env, check=True)
    for header in [*release.NATIVE.glob("csrc/include/*.h"), _HERE / "ck_tile_shim.h"]:
        shutil.copyfile(header, folder / header.name)
    (folder / "hip").mkdir(exist_ok=True)
    (folder / "hip/hip_fp16.h").touch()  # which they include and do not use
    native.shared_library(target, [*_COMPILER, f"-I{folder}", "-x", "c++", *files, "-Wl,-z,lazy"])
    return target
