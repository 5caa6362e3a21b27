"""Our calls against the source of a newer AITER than PyPI's, such as the one that a host pins.

AITER_CHECKOUT names a checkout of https://github.com/ROCm/aiter, of release 0.1.20 or later.
"""

import ast
import importlib
import inspect
import os
import pkgutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from atom_plugin.kernels.aiter import calls
from tests.gpu.aiter_bypass import declared_signature
from tests.gpu.stand_ins.all_reduce import CustomAllreduce

pytestmark = pytest.mark.slow
CALLS = {
    f"{module.name}.{name}": call
    for module in pkgutil.iter_modules(calls.__path__)
    for name, call in vars(importlib.import_module(f"{calls.__name__}.{module.name}")).items()
    if isinstance(call, calls.Call)
}


@pytest.fixture(scope="module")
def checkout():
    if "AITER_CHECKOUT" not in os.environ:
        pytest.skip("AITER_CHECKOUT does not name a checkout of AITER")
    return Path(os.environ["AITER_CHECKOUT"])


def statements(checkout, path):
    return ast.parse((checkout / path).read_text()).body


def todays_module(checkout, module):
    """Its Triton kernels have moved, and an import hook maps the old names."""
    package, _, name = module.rpartition(".")
    for each in statements(checkout, "aiter/ops/triton/__init__.py"):
        if isinstance(each, ast.Assign) and ast.unparse(each.targets[0]) == "_BACKWARD_COMPAT_MAP":
            moved = ast.literal_eval(each.value)
            if package == "aiter.ops.triton" and name in moved:
                return f"{package}.{moved[name]}"
    return module


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_fits(checkout, call):
    signature = declared_signature(
        checkout, replace(call, module=todays_module(checkout, call.module))
    )
    assert signature is not None, f"{call.module} has no {call.name}"
    signature.bind(**dict.fromkeys(call.keywords.split()))


def test_its_triton_attention_is_right_through_our_adapter(checkout):
    """The tests that run on PyPI's kernels, on the checkout's."""
    tests = [
        "test_aiter_attention.py::TestTritonKernels",
        "test_aiter_attention.py::test_an_fp8_cache",
        "test_aiter_attention.py::test_nan_in_unused_slots_reaches_no_row",
        "test_aiter_attention.py::test_aiters_own_writer_shuffles_keys_as_we_do",
        "test_aiter_latent.py::test_the_fp8_indexer[True-gfx942]",
        "test_real_cache.py::test_each_kernel_of_unified_attention_is_checked",
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.gpu.checkout_bypass"]
    subprocess.run([*command, *(str(Path(__file__).parent / each) for each in tests)], check=True)


def test_the_fused_all_reduce_fits(checkout):
    source = statements(checkout, "aiter/dist/device_communicators/custom_all_reduce.py")
    (communicator,) = (each for each in source if getattr(each, "name", "") == "CustomAllreduce")
    ours = CustomAllreduce.custom_fused_ar_rms
    (method,) = (each for each in communicator.body if getattr(each, "name", "") == ours.__name__)
    required = method.args.args[: len(method.args.args) - len(method.args.defaults)]
    assert [each.arg for each in required] == list(inspect.signature(ours).parameters)
    written = {
        each.attr
        for each in ast.walk(communicator)
        if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)
    }
    assert {"rank", "world_size", "fully_connected", "disabled"} <= written
