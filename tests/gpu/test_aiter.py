"""Our adapter over the installed AITER: its Triton kernels interpreted, the rest stood in for."""

import dataclasses
import importlib
import sys

import pytest
import torch

from atom_plugin.kernels.aiter import calls
from atom_plugin.kernels.aiter.backend import AiterBackend
from atom_plugin.kernels.aiter.calls import dense as dense_calls
from atom_plugin.kernels.aiter.calls import moe as moe_calls
from atom_plugin.kernels.aiter.calls import shuffle as shuffle_calls
from atom_plugin.kernels.gpu import INTERPRETER
from atom_plugin.kernels.interface import Unsupported
from atom_plugin.kernels.verify import cases
from tests.kernels.test_ops import CLAMPED, ROUTINGS, Ops, check

pytestmark = pytest.mark.usefixtures("called")
INSTINCT = dataclasses.replace(INTERPRETER, arch="gfx942")
each_16_bit = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture
def backend():
    return AiterBackend(INTERPRETER)


class TestTritonKernels:
    test_norm = Ops.test_norm
    test_norm_of_each_head = Ops.test_norm_of_each_head

    def test_they_are_the_ones_that_run(self, backend, called):
        check(cases.norm, backend, torch.bfloat16, torch.bfloat16, 2, 64, True)
        assert set(called) == {dense_calls.TRITON_ADD_NORM}


@each_16_bit
@pytest.mark.parametrize("tokens", [0, 5])
def test_native_calls_fit_their_declared_signatures(called, dtype, tokens):
    backend = AiterBackend(INSTINCT)
    check(cases.norm, backend, dtype, dtype, tokens, 64, True)
    for gated in (False, True):
        check(cases.linear, backend, dtype, dtype, tokens, 64, 48, True, gated)
    once = dict.fromkeys([dense_calls.ADD_NORM, dense_calls.GEMM_TUNING, dense_calls.SILU_GATE], 1)
    assert called == ({**once, dense_calls.GEMM: 2} if tokens else {})


def test_a_product_that_aiter_would_leave_to_torch_needs_no_copy(called):
    check(cases.linear, AiterBackend(INSTINCT), torch.bfloat16, torch.bfloat16, 9, 64, 48, True)
    assert set(called) == {dense_calls.GEMM_TUNING}


@each_16_bit
def test_routing_and_shuffled_experts_by_round_trip(called, dtype):
    backend = AiterBackend(INSTINCT)
    for routing in ("softmax", "sigmoid", "groups"):
        check(cases.router, backend, torch.float32, dtype, 5, 64, *ROUTINGS[routing])
    check(cases.experts, backend, dtype, dtype, 5, 256, 128, 3, 2)
    routed = {moe_calls.SOFTMAX_ROUTING: 1, moe_calls.SIGMOID_ROUTING: 2}
    assert called == {**routed, shuffle_calls.WEIGHT: 2, moe_calls.FUSED_EXPERTS: 1}
    with pytest.raises(Unsupported, match="clamped as GPT-OSS"):
        cases.experts(backend, dtype, 5, 256, 128, 3, 2, CLAMPED)


@pytest.mark.parametrize(
    "changed, reason",
    [
        (None, "has no rmsnorm2d_fwd_with_add"),
        (lambda out, x, residual_in, residual_out, weight, epsilon: 0, "no longer takes input"),
        (lambda out, input, residual_in, residual_out, weight, epsilon, mode: 0, "now needs mode"),
    ],
)
def test_a_changed_function_is_unsupported(monkeypatch, changed, reason):
    monkeypatch.setattr(
        sys.modules[dense_calls.ADD_NORM.module], dense_calls.ADD_NORM.name, changed
    )
    with pytest.raises(Unsupported, match=reason):
        AiterBackend(INSTINCT).norm(torch.ones(8).half(), 1e-5)


def test_a_compiled_op_is_probed_through_its_schema(monkeypatch):
    """AITER's own decorator, which hides the signature."""
    guard = importlib.import_module("aiter.jit.utils.torch_guard")

    def probed(out: torch.Tensor, input: torch.Tensor, limit: float = 0.0) -> None: ...

    module = dense_calls.SILU_GATE.module
    hidden = guard.torch_compile_guard()(probed)
    monkeypatch.setattr(sys.modules[module], "probed", hidden, raising=False)
    assert calls.Call(module, "probed", "out input").find()
    with pytest.raises(Unsupported, match="now needs input"):
        calls.Call(module, "probed", "out").find()
