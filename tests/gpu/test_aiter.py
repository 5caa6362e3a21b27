"""Our adapter over the installed AITER: its Triton kernels interpreted, the rest stood in for."""

import dataclasses
import importlib
import sys

import pytest
import torch

from atom_plugin.contract import AttentionSpec, KVCache, Limits
from atom_plugin.kernels.aiter import calls, layout
from atom_plugin.kernels.aiter.backend import AiterBackend
from atom_plugin.kernels.aiter.calls import attention as attention_calls
from atom_plugin.kernels.aiter.calls import dense as dense_calls
from atom_plugin.kernels.aiter.calls import moe as moe_calls
from atom_plugin.kernels.gpu import INTERPRETER
from atom_plugin.kernels.interface import Unsupported
from atom_plugin.kernels.triton.attention import TritonAttention
from atom_plugin.kernels.verify import attention_check, cases, paged_cases
from tests.gpu import aiter_bypass
from tests.kernels.test_ops import CLAMPED, REFERENCE, ROUTINGS, Ops, check, each_dtype

pytestmark = pytest.mark.usefixtures("called")
INSTINCT = dataclasses.replace(INTERPRETER, arch="gfx942")
CPU = torch.device("cpu")
SGLANG_PAGES = paged_cases.Paging(16, interleaved=False, index_dtype=torch.int64)
each_16_bit = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
each_paging = pytest.mark.parametrize(
    "paging", [paged_cases.VLLM_PAGING, SGLANG_PAGES], ids=["v", "s"]
)


@pytest.fixture
def backend():
    return AiterBackend(INTERPRETER)


@pytest.mark.slow  # AITER's rotary kernel is a program for each head of each token
class TestSharedAttention:
    test_attention = Ops.test_attention
    test_attention_variants = Ops.test_attention_variants
    test_sliding_window = Ops.test_sliding_window
    test_attention_sinks = Ops.test_attention_sinks


class TestTritonKernels:
    test_norm = Ops.test_norm
    test_norm_of_each_head = Ops.test_norm_of_each_head

    @each_dtype
    @pytest.mark.parametrize("sliding_window", [None, 20])
    def test_attention(self, backend, dtype, sliding_window):
        spec = AttentionSpec(2, 1, 32, 0.2, dtype, sliding_window)
        check(paged_cases.attention, backend, dtype, spec, [(0, 3), (70, 1), (5, 0), (31, 2)])

    @each_paging
    def test_they_are_the_ones_that_run(self, backend, called, paging):
        spec = AttentionSpec(4, 2, 32, 0.2, torch.bfloat16)
        check(
            paged_cases.attention, backend, spec.dtype, spec, [(20, 3), (9, 1)], paging, padding=1
        )
        check(cases.norm, backend, spec.dtype, spec.dtype, 2, 64, True)
        assert set(called) == {
            attention_calls.ROTATE_AND_CACHE,
            attention_calls.UNIFIED_ATTENTION,
            dense_calls.TRITON_ADD_NORM,
        }

    def test_a_context_long_enough_to_be_split(self, backend):
        spec = AttentionSpec(2, 1, 32, 0.2, torch.float32)
        check(paged_cases.attention, backend, spec.dtype, spec, [(530, 1)], padding=1)


@each_16_bit
@pytest.mark.parametrize("tokens", [0, 5])
def test_native_calls_fit_their_declared_signatures(called, dtype, tokens):
    backend = AiterBackend(INSTINCT)
    check(cases.norm, backend, dtype, dtype, tokens, 64, True)
    for gated in (False, True):
        check(cases.linear, backend, dtype, dtype, tokens, 64, 48, True, gated)
    assert called == (
        {dense_calls.ADD_NORM: 1, dense_calls.GEMM: 2, dense_calls.SILU_GATE: 1} if tokens else {}
    )


@each_16_bit
def test_routing_and_shuffled_experts_by_round_trip(called, dtype):
    backend = AiterBackend(INSTINCT)
    for routing in ("softmax", "sigmoid", "groups"):
        check(cases.router, backend, torch.float32, dtype, 5, 64, *ROUTINGS[routing])
    check(cases.experts, backend, dtype, dtype, 5, 256, 128, 3, 2)
    routed = {moe_calls.SOFTMAX_ROUTING: 1, moe_calls.SIGMOID_ROUTING: 2}
    assert called == {**routed, moe_calls.SHUFFLE: 2, moe_calls.FUSED_EXPERTS: 1}
    with pytest.raises(Unsupported, match="no clamp"):
        cases.experts(backend, dtype, 5, 256, 128, 3, 2, CLAMPED)


@each_16_bit
@each_paging
@pytest.mark.parametrize(
    "sequences, by_assembly",
    [([(0, 19), (70, 1), (30, 5)], 0), ([(140, 1)], 0), ([(0, 1), (15, 1), (40, 1)], 1)],
    ids=["mixed", "one decode", "many decodes"],
)
def test_the_shuffled_cache_by_round_trip(dtype, paging, sequences, by_assembly):
    spec = AttentionSpec(4, 2, 128, 128**-0.5, dtype)
    before = aiter_bypass.native_calls["pa_fwd_asm"]
    found, wanted = (
        attention_check.attend(backend.attention(spec), CPU, spec, sequences, paging)
        for backend in (AiterBackend(INSTINCT), REFERENCE)
    )
    assert cases.error(found, wanted) <= cases.TOLERANCE[dtype]
    assert aiter_bypass.native_calls["pa_fwd_asm"] - before == by_assembly


def test_aiters_own_writer_shuffles_keys_as_we_do():
    spec = AttentionSpec(1, 1, 128, 0.1, torch.bfloat16)
    batch, blocks = paged_cases.paged_batch([(10, 9)], SGLANG_PAGES, CPU)
    q, k, v = torch.randn(3, 9, 128).bfloat16()
    ours, theirs = (KVCache(*q.new_zeros(2, blocks, 1, 16, 128)) for _ in range(2))
    op = TritonAttention(spec, INSTINCT, layout.PACK)
    plan = op.new_plan(Limits(9, 1, 32))
    plan.update(batch)
    op.rotate_and_cache(q, k, v, None, ours, plan)
    attention_calls.ROTATE_AND_CACHE.find()(
        **{"q": q[:, None], "k": k[:, None], "v": v[:, None], "k_scale": None, "v_scale": None},
        **{"pos": batch.positions, "cos": torch.ones(32, 64), "sin": torch.zeros(32, 64)},
        key_cache=layout.shuffled_views(theirs)[0],
        value_cache=theirs.values.mT,
        slot_mapping=batch.slots,
        is_neox=True,
        flash_layout=False,
    )
    assert ours.keys.any() and torch.equal(ours.keys, theirs.keys)


@pytest.mark.parametrize("token_major", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_shuffling_keeps_each_block_in_its_own_memory(token_major, interleaved):
    def blocks(width):
        shape = (3, 16, 2, width) if token_major else (3, 2, 16, width)
        return torch.zeros(shape).half().transpose(1, 1 + token_major)

    cache = KVCache(*(blocks(256).chunk(2, -1) if interleaved else (blocks(128), blocks(128))))
    for view in layout.shuffled_views(layout.for_assembly(cache)):
        view[1] += 1
    for plain in (cache.keys, cache.values):
        assert (plain[1] == 1).all() and not plain[::2].any()


@pytest.mark.parametrize("shape", [(4, 2, 32, 128), (2**20, 2, 16, 128)], ids=["block", "size"])
def test_a_cache_that_the_assembly_cannot_address_stays_plain(shape):
    keys = torch.empty(shape, dtype=torch.float16, device="meta")
    assert layout.for_assembly(KVCache(keys, keys)) is None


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
