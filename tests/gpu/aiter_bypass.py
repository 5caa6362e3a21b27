"""Lets the installed AITER be imported without ROCm. For the tests only.

Its Triton kernels are the real ones, interpreted. Its assembly, CK and HIP kernels cannot run, so
each is stood in for by torch code, behind the signature that AITER's source declares.
"""

import ast
import collections
import functools
import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType

from tests.gpu import interpreter
from tests.gpu.graphs import recorder
from tests.gpu.stand_ins import attention, dense, gemms, moe, shuffle

native_calls = collections.Counter()
_STAND_INS = (
    attention.STAND_INS | dense.STAND_INS | gemms.STAND_INS | moe.STAND_INS | shuffle.STAND_INS
)


@functools.cache
def install():
    interpreter.install()
    sys.path.append(f"{sys.prefix}/amd-aiter")  # where ci/env puts it
    spec = importlib.util.find_spec("aiter")
    assert spec, "amd-aiter is not installed: run ci/env"
    sys.modules["aiter"] = importlib.util.module_from_spec(spec)  # its __init__ never runs
    # Packages import their kernels, which ask for the device as they load.
    kernels = importlib.util.find_spec("aiter.ops.triton")
    arch_info = _load(kernels, "utils._triton.arch_info")
    arch_info.get_arch, arch_info.is_fp4_avail = lambda: "gfx942", lambda: True
    arch_info.get_device = lambda: "MI350X"  # it picks the tiles, and only this one has MXFP4's
    sys.modules["aiter.ops.enum"] = ModuleType("aiter.ops.enum")  # a compiled module
    sys.modules["aiter.ops.enum"].QuantType = moe.QuantType
    sys.modules["aiter.ops.enum"].ActivationType = moe.ActivationType
    _load(kernels, "utils.device_info").get_num_sms = lambda: 1
    importlib.import_module("aiter.ops.triton.utils._triton").arch_info = arch_info
    for call, body in _STAND_INS.items():
        module = sys.modules.setdefault(call.module, ModuleType(call.module))
        if signature := declared_signature(Path(spec.origin).parents[1], call):
            setattr(module, call.name, _behind(signature, call.name, body))


def as_newer_release(monkeypatch):
    """Gives each stand-in its own signature, which is that of a release newer than PyPI's."""
    for call, body in _STAND_INS.items():
        function = _behind(inspect.signature(body), call.name, body)
        monkeypatch.setattr(sys.modules[call.module], call.name, function, raising=False)


def _load(package, name):
    path = Path(package.origin).parent / f"{name.replace('.', '/')}.py"
    spec = importlib.util.spec_from_file_location(f"{package.name}.{name}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def declared_signature(root, call):
    """In the AITER under `root`. None if it has no such function."""
    source = root / f"{call.module.replace('.', '/')}.py"
    body = ast.parse(source.read_text()).body if source.exists() else []
    functions = [f for f in body if isinstance(f, ast.FunctionDef) and f.name == call.name]
    if not functions:
        return None
    declared = functions[-1].args
    required = len(declared.args) - len(declared.defaults)
    defaults = [inspect.Parameter.empty] * required + list(map(ast.unparse, declared.defaults))
    kind = inspect.Parameter.KEYWORD_ONLY  # so that a call by position fails
    return inspect.Signature(
        inspect.Parameter(argument.arg, kind, default=default)
        for argument, default in zip(declared.args, defaults, strict=True)
    )


def _behind(signature, name, body):
    def function(**keywords):
        signature.bind(**keywords)
        native_calls[name] += 1
        return recorder.launch(name, body, **keywords)

    function.__signature__ = signature
    return function
