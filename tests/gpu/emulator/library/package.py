"""Imports AITER without ROCm, and decides what becomes of each of its compiled functions."""

import enum
import functools
import importlib
import importlib.util
import inspect
import logging
import os
import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

from tests.gpu.emulator.library import (
    flash_attention,
    hip_stand_ins,
    launchers,
    release,
    wheel_launchers,
)
from tests.gpu.emulator.machine import native
from tests.gpu.emulator.machine.instruction import NotEmulated

# Modules that look for ROCm's tools or FlyDSL as they load. We call nothing in them.
_ABSENT = [
    "cpp_extension",
    "aiter.jit.utils.cpp_extension",
    *(f"csrc.cpp_itfs.{name}" for name in ("pa.pa", "pa.pa_v1", "pa.pa_ragged", "torch_utils")),
    "aiter.ops.triton.gluon.pa_decode_gluon",
    "aiter.ops.flydsl.kernels.flash_attn_func_gfx1201",
    "aiter.ops.flydsl.kernels.fmha_gfx1250.fmha_kernel",
]


@functools.cache
def install(gpu):
    sys.path += [str(release.ROOT), str(release.INSTALLED)]  # the second has its dependencies
    os.environ |= {"GPU_ARCHS": gpu.arch, "CU_NUM": str(gpu.compute_units)}
    os.environ["AITER_JIT_DIR"] = str(native.cached_folder("aiter", *launchers.sources()))
    if release.IS_CHECKOUT:
        _declare_version(Path(os.environ["AITER_JIT_DIR"]))
    sys.modules |= {name: mock.MagicMock() for name in _ABSENT}
    card = SimpleNamespace(multi_processor_count=gpu.compute_units, gcnArchName=gpu.arch)
    torch.cuda.current_device, torch.cuda.get_device_properties = lambda: 0, lambda device: card
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    torch.cuda.current_stream = lambda device=None: SimpleNamespace(cuda_stream=0)
    torch.empty = functools.partial(_not_on_cuda, torch.empty)

    # Its __init__ imports every op, so names are looked up as they are asked for instead.
    aiter = sys.modules["aiter"] = importlib.util.module_from_spec(
        importlib.util.find_spec("aiter")
    )
    aiter.logger, aiter.__getattr__ = logging.getLogger("aiter"), _exported
    sys.modules["aiter.ops.enum"] = enums = _enums()
    vars(aiter).update({name: getattr(enums, name) for name in enums.__all__})
    core = importlib.import_module("aiter.jit.core")
    core.compile_ops = functools.partial(_compile_ops, gpu)
    for name in ("chip_info", "aiter.jit.utils.chip_info"):
        importlib.import_module(name)._detect_native = lambda: [gpu.arch]
    # Merging its tables of tuned kernels can rewrite them, so only the main one of each is read.
    for name, path in vars(core).items():
        if name.startswith("AITER_CONFIG_") and isinstance(path, str):
            os.environ[name] = path
    aiter.dtypes = importlib.import_module("aiter.utility.dtypes")


def _not_on_cuda(make, *args, device=None, **keywords):
    return make(*args, device="cpu" if device == "cuda" else device, **keywords)


def _declare_version(folder):
    """A checkout is not installed, and so has none."""
    (folder / "amd_aiter.dist-info").mkdir(exist_ok=True)
    metadata = f"Name: amd-aiter\nVersion: {release.OLDEST_CHECKOUT}\n"
    (folder / "amd_aiter.dist-info/METADATA").write_text(metadata)
    sys.path.insert(0, str(folder))


def _exported(name):
    package = release.ROOT / "aiter"
    for module in re.findall(r"from \.ops\.(\w+) import \*", (package / "__init__.py").read_text()):
        source = package / "ops" / f"{module}.py"
        if source.exists() and re.search(rf"^def {name}\(", source.read_text(), re.MULTILINE):
            return getattr(importlib.import_module(f"aiter.ops.{module}"), name)
    raise AttributeError(name)


def _enums():
    """They come from a compiled module."""
    module, header = ModuleType("aiter.ops.enum"), release.NATIVE / "csrc/include/aiter_enum.h"
    module.Enum, module.__all__ = int, []
    for name, body in re.findall(r"enum class (\w+)[^{]*{(.*?)}", header.read_text(), re.DOTALL):
        members, value = {}, -1
        for member, given in re.findall(r"^\s*(\w+)(?:\s*=\s*(-?\d+))?", body, re.MULTILINE):
            value = members[member] = int(given) if given else value + 1
        setattr(module, name, enum.IntEnum(name, members))
        module.__all__.append(name)
    return module


def _compile_ops(gpu, module, fc_name=None, *_, **options):
    def decorate(declared):
        name, signature = fc_name or declared.__name__, inspect.signature(declared)

        @functools.wraps(declared)
        def call(*args, **keywords):
            bound = signature.bind(*args, **keywords)
            bound.apply_defaults()
            if name in hip_stand_ins.STAND_INS:
                return hip_stand_ins.STAND_INS[name](**bound.arguments)
            if options.get("ffi_type") == "ctypes":
                return launchers.call(gpu, module, name, declared, bound.args)
            if release.IS_CHECKOUT and name == flash_attention.NAME:
                return flash_attention.call(gpu, **bound.arguments)
            if not release.IS_CHECKOUT and name in wheel_launchers.LAUNCHERS:
                return wheel_launchers.LAUNCHERS[name](gpu, **bound.arguments)
            raise NotEmulated(f"{name} is in HIP or CK, and there is no binary of it")

        return call

    return decorate
