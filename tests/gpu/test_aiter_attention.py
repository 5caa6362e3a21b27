"""Paged attention on AITER: its Triton kernels interpreted, its assembly stood in for."""

import dataclasses
import importlib.metadata

import pytest
import torch

from atom_plugin.contract import AttentionSpec, KVCache, Limits
from atom_plugin.kernels.aiter import layout
from atom_plugin.kernels.aiter.backend import AiterBackend
from atom_plugin.kernels.aiter.calls import attention as attention_calls
from atom_plugin.kernels.gpu import INTERPRETER
from atom_plugin.kernels.triton.attention import TritonAttention
from atom_plugin.kernels.verify import attention_check, cases, paged_cases
from tests.gpu import aiter_bypass
from tests.kernels.test_ops import REFERENCE, Ops, check, each_dtype

pytestmark = pytest.mark.usefixtures("called")
MI300, MI350 = (dataclasses.replace(INTERPRETER, arch=arch) for arch in ("gfx942", "gfx950"))
BF16 = torch.bfloat16
CPU = torch.device("cpu")
SGLANG_PAGES = paged_cases.Paging(16, interleaved=False, index_dtype=torch.int64)
each_16_bit = pytest.mark.parametrize("dtype", [torch.float16, BF16], ids=str)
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
    test_verifying = Ops.test_verifying


class TestTritonKernels:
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
        assert set(called) == {
            attention_calls.ROTATE_AND_CACHE,
            attention_calls.UNIFIED_ATTENTION,
        }

    @pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
    def test_a_context_long_enough_to_be_split(self, backend, dtype):
        spec = AttentionSpec(2, 1, 32, 0.2, dtype)
        check(paged_cases.attention, backend, dtype, spec, [(530, 1)], padding=1)

    def test_a_verify_step_in_segments(self, backend):
        """The last segment has keys only for the drafts."""
        spec = AttentionSpec(2, 1, 32, 0.2, BF16)
        check(paged_cases.attention, backend, BF16, spec, [(510, 4)], padding=1)

    def test_sequences_of_padding_that_have_no_row(self, backend):
        spec = AttentionSpec(2, 1, 32, 0.2, BF16)
        batch, blocks = paged_cases.paged_batch([(9, 1), (0, 0), (0, 0)], SGLANG_PAGES, CPU)
        cache = KVCache.within(torch.ones(blocks, 1, 16, 64, dtype=BF16), spec)
        op, (out, q) = backend.attention(spec), torch.full((2, 3, 64), 2, dtype=BF16)
        plan = op.new_plan(Limits(1, 3, 16))
        plan.update(batch)
        op.run(out[:1], q[:1], cache, plan)
        assert (out[:1] == 1).all() and (out[1:] == 2).all()


@pytest.mark.parametrize("release, name", [("0.1.15", "aiter"), ("0.1.16", "triton")])
def test_newer_releases_get_no_fp32_cache(monkeypatch, backend, release, name):
    monkeypatch.setattr(importlib.metadata, "version", {"amd-aiter": release}.get)
    op, keys = backend.attention(AttentionSpec(2, 1, 32, 0.2, torch.float32)), torch.empty(4, 1, 16)
    assert op.kernels(KVCache(keys, keys)).decode.startswith(name)


@pytest.mark.parametrize("release, name", [("0.1.11", "triton"), ("0.1.12", "aiter")])
def test_older_releases_get_no_padded_head(monkeypatch, backend, release, name):
    monkeypatch.setattr(importlib.metadata, "version", {"amd-aiter": release}.get)
    op, keys = backend.attention(AttentionSpec(2, 1, 96, 0.1, torch.float16)), torch.empty(4, 1, 16)
    assert op.kernels(KVCache(keys, keys)).decode.startswith(name)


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
        for backend in (AiterBackend(MI300), REFERENCE)
    )
    assert cases.error(found, wanted) <= cases.TOLERANCE[dtype]
    assert aiter_bypass.native_calls["pa_fwd_asm"] - before == by_assembly


@pytest.mark.parametrize(
    "heads, sequences, by_assembly",
    [
        (4, [(14, 4), (5, 0), (0, 2), (40, 1)], 1),
        (4, [(14, 5), (0, 2)], 0),
        (9, [(14, 2)], 0),
        (2, [(140, 2)], 0),
    ],
    ids=["a crowd", "too many drafts", "too large a group", "too few to leave keys whole"],
)
def test_which_verify_steps_the_assembly_takes(called, heads, sequences, by_assembly):
    spec = AttentionSpec(heads, 1, 128, 128**-0.5, BF16)
    found, wanted = (
        attention_check.attend(backend.attention(spec), CPU, spec, sequences, SGLANG_PAGES)
        for backend in (AiterBackend(MI300), REFERENCE)
    )
    assert cases.error(found, wanted) <= cases.TOLERANCE[BF16]
    assert called[attention_calls.ASSEMBLY_DECODE] == by_assembly


def test_aiters_own_writer_shuffles_keys_as_we_do():
    spec = AttentionSpec(1, 1, 128, 0.1, torch.bfloat16)
    batch, blocks = paged_cases.paged_batch([(10, 9)], SGLANG_PAGES, CPU)
    q, k, v = torch.randn(3, 9, 128).bfloat16()
    ours, theirs = (KVCache(*q.new_zeros(2, blocks, 1, 16, 128)) for _ in range(2))
    op = TritonAttention(spec, MI300, layout.PACK)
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
    for view in layout.shuffled_views(layout.for_assembly(cache, 2**31)):
        view[1] += 1
    for plain in (cache.keys, cache.values):
        assert (plain[1] == 1).all() and not plain[::2].any()
    # Another server may have chosen other kernels, or may cut the heads otherwise.
    assert (
        layout.for_assembly(KVCache(cache.keys, cache.values, is_transferred=True), 2**31) is None
    )


@pytest.mark.parametrize(
    "release, shape, by_assembly",
    [
        ("0.1.7.post2.dev18", (2**18, 2, 16, 128), True),  # 2 GiB
        ("0.1.7.post2.dev18", (2**18 + 1, 2, 16, 128), False),
        ("0.1.dev1+g1234567", (2**18 + 1, 2, 16, 128), False),  # built with no tag
        ("0.1.21.post2", (2**19, 2, 16, 128), True),  # 4 GiB
        ("0.1.21.post2", (2**19 + 1, 2, 16, 128), False),
        ("0.1.21.post2", (4, 2, 32, 128), False),
    ],
)
def test_the_assembly_gets_only_a_cache_that_it_can_address(
    monkeypatch, release, shape, by_assembly
):
    monkeypatch.setattr(importlib.metadata, "version", {"amd-aiter": release}.get)
    op = AiterBackend(MI300).attention(AttentionSpec(4, 2, 128, 128**-0.5, BF16))
    keys = torch.empty(shape, dtype=BF16, device="meta")
    assert ("pa_fwd_asm" in op.kernels(KVCache(keys, keys)).decode) == by_assembly


@pytest.mark.parametrize("gpu", [MI300, MI350], ids=lambda gpu: gpu.arch)
def test_an_fp8_cache(called, gpu):
    spec = AttentionSpec(2, 1, 32, 0.2, BF16, fp8=True, cache_scales=(0.7, 0.05))
    check(paged_cases.attention, AiterBackend(gpu), BF16, spec, [(0, 3), (70, 1)])
    assert called == {attention_calls.UNIFIED_ATTENTION: 1}


@pytest.mark.parametrize("gpu", [MI300, MI350], ids=lambda gpu: gpu.arch)
def test_the_hardware_reads_an_fp8_cache_as_it_was_written(gpu):
    """-1e-9 rounds to minus zero, which is NaN on gfx942."""
    spec, fp8 = AttentionSpec(1, 1, 16, 1, BF16, fp8=True), layout.HardwareFp8.of(gpu.arch)
    k = torch.tensor([[-1e-9, torch.nan, -448, 2**-9] * 4], dtype=BF16)
    _, step, cache = paged_cases.unwritten(spec, [(0, 1)], SGLANG_PAGES, CPU)
    op = AiterBackend(gpu).attention(spec)
    plan = op.new_plan(Limits(2, 2, 16))
    plan.update(step)
    op.rotate_and_cache(k, k, k, None, cache, plan)
    read = cache.keys[-1, :, 0].view(fp8.dtype).float() * fp8.gain
    torch.testing.assert_close(read, k.float(), atol=1e-8, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    "head_dim, call",
    [(128, attention_calls.ASSEMBLY_DECODE), (32, attention_calls.UNIFIED_ATTENTION)],
    ids=["assembly", "unified"],
)
def test_nan_in_unused_slots_reaches_no_row(called, head_dim, call):
    """Block 0 is no sequence's, and the last row is padding."""
    spec = AttentionSpec(4, 2, head_dim, 128**-0.5, BF16)
    cache = KVCache.within(torch.full((40, 2, 16, 2 * head_dim), torch.nan, dtype=BF16), spec)
    history, step, _ = paged_cases.unwritten(spec, [(0, 1), (20, 1)], SGLANG_PAGES, CPU, cache)
    op, x = AiterBackend(MI300).attention(spec), torch.ones(23, 4 * head_dim, dtype=BF16)
    plan, out = op.new_plan(Limits(23, 3, 32)), torch.ones_like(x[:3])
    plan.update(history)
    op.rotate_and_cache(x, *x.chunk(2, dim=1), None, cache, plan)
    plan.update(step)
    op.run(out, x[:3], cache, plan)
    assert called[call] == 1 and out.isfinite().all() and (out[:2] == 1).all()
