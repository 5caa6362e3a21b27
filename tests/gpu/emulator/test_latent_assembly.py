"""AITER's latent attention in assembly, through our adapter and without its guards."""

import pytest
import torch

from atom_plugin.contract import AttentionSpec, KVCache
from atom_plugin.kernels.aiter import latent_assembly
from atom_plugin.kernels.verify import attention_check, cases, paged_cases
from atom_plugin.kernels.verify.measure import CPU, REFERENCE
from tests.gpu.emulator.machine.kernel import Fault

pytestmark = pytest.mark.only_on("gfx942", "gfx950")
BF16, ASSEMBLY = torch.bfloat16, "mla_"
STEPS = {
    "whole": [(0, 3), (70, 1), (5, 0), (18, 1)],  # too short for the keys to be split
    "split": [(1100, 1), (0, 1), (127, 1), (128, 1), (300, 2)],  # some splits get no keys
}
each_cache = pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])


def latent(heads, fp8=False, index_topk=None):
    scales = (0.7, 0.7) if fp8 else (1.0, 1.0)
    options = {"index_topk": index_topk, "fp8": fp8, "cache_scales": scales}
    return AttentionSpec(heads, 1, 576, 0.1, BF16, latent=512, **options)


def excess(aiter, spec, step, paging=paged_cases.VLLM_PAGING, within=None):
    """The error over what is allowed. Unused slots hold NaN."""
    op, reference = aiter.attention(spec), REFERENCE.attention(spec)
    found, _ = attention_check.attend(op, CPU, spec, step, paging, within, spec.fp8)
    wanted, _ = attention_check.attend(reference, CPU, spec, step, paging, None, spec.fp8)
    bound = attention_check.FP8_WEIGHTS_TOLERANCE if spec.fp8 else cases.TOLERANCE[BF16]
    return cases.error([found], [wanted]) / bound


def cache_of(spec, extra_blocks):
    """Of 4 GiB, less a part of a block. Only the blocks that are used take any memory."""
    blocks = 2**32 // (16 * 576 * spec.cache_dtype.itemsize) + extra_blocks
    return KVCache.within(torch.empty((blocks, 1, 16, 576), dtype=spec.cache_dtype), spec)


@each_cache
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("heads", [8, 16, 32, 128])
def test_dense(aiter, ran, heads, step, fp8):
    assert excess(aiter, latent(heads, fp8), STEPS[step]) <= 1
    assert ran(ASSEMBLY)


def verify_step(tokens, split):
    """When split, its lengths surround the ends of tiles, past which only drafts may have keys."""
    lengths = [16, 17, 31, 32, 33, 34, 39, 64, 65, 129, *([1025] if split else [])]
    lengths = [length for length in lengths if split or length <= 128]
    return [
        (0, tokens),
        (5, 0),
        (0, 1),
        (40, 1),
        *((length - tokens, tokens) for length in lengths),
    ]


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize("heads, tokens", [(16, 2), (8, 3), (16, 4), (8, 5), (16, 8)])
def test_verifying(aiter, ran, heads, tokens, split):
    assert excess(aiter, latent(heads), verify_step(tokens, split)) <= 1
    assert ran("qh16_m16x4" if tokens <= 4 else "qh16_m32x4")


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize("tokens", [2, 3, 4])
def test_verifying_in_fp8(aiter, gpu, ran, tokens, split):
    assert excess(aiter, latent(16, fp8=True), verify_step(tokens, split)) <= 1
    assert ran("qseqlen4" if gpu.arch == "gfx942" else "qseqlen1")


@pytest.mark.only_on("gfx950")
def test_unguarded_fp8s_kernel_for_four_tokens_is_wrong_with_splits(aiter, ran, monkeypatch):
    monkeypatch.setattr(latent_assembly, "_multi_token_widths", lambda *_: [4])
    assert excess(aiter, latent(16, fp8=True), [(1021, 4)]) > 5
    assert ran("qseqlen4")


def test_unguarded_fp8s_kernel_for_two_tokens_overruns_a_ragged_step(aiter, monkeypatch):
    monkeypatch.setattr(latent_assembly, "_multi_token_widths", lambda *_: [2])
    with pytest.raises(Fault, match=r"qseqlen2.* outside its tensors"):
        excess(aiter, latent(16, fp8=True), verify_step(2, split=True))


@pytest.mark.parametrize("fp8, tokens", [(False, 4), (False, 8), (True, 4)])
def test_verifying_in_the_last_blocks_with_nan_in_slot_0(aiter, ran, fp8, tokens):
    spec = latent(16, fp8)
    cache = cache_of(spec, 0)
    cache.keys[0] = 0x80 if fp8 else torch.nan
    assert excess(aiter, spec, [(15, tokens)], within=cache) <= 1
    assert ran(ASSEMBLY)


@each_cache
@pytest.mark.parametrize("heads", [8, 128])
def test_sparse(aiter, ran, heads, fp8):
    spec = latent(heads, fp8, index_topk=512)
    assert excess(aiter, spec, STEPS["split"], paged_cases.SGLANG_PAGING) <= 1
    assert ran(ASSEMBLY)


@each_cache
@pytest.mark.parametrize("heads", [16, 128])
def test_nan_in_slot_0_reaches_no_row(aiter, ran, heads, fp8):
    spec = latent(heads, fp8)
    memory = torch.full((40, 1, 16, 576), 0xFF if fp8 else torch.nan, dtype=spec.cache_dtype)
    memory[0, 0, 0, ::2] = 0x80 if fp8 else torch.inf  # which is gfx942's NaN
    assert excess(aiter, spec, [(9, 1)], within=KVCache.within(memory, spec)) <= 1
    assert ran(ASSEMBLY)


@each_cache
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("extra_blocks", [0, 2])
def test_the_last_blocks_of_a_large_cache(aiter, ran, extra_blocks, heads, fp8):
    spec = latent(heads, fp8)
    assert excess(aiter, spec, [(15, 1)], within=cache_of(spec, extra_blocks)) <= 1
    assert ran(ASSEMBLY) == (extra_blocks == 0)


def test_unguarded_the_assembly_is_wrong_past_4_gib(aiter, ran, monkeypatch):
    monkeypatch.setattr(latent_assembly, "_LARGEST_CACHE", 2**40)
    assert excess(aiter, latent(16), [(15, 1)], within=cache_of(latent(16), 2)) > 10
    assert ran(ASSEMBLY)


@each_cache
def test_it_passes_the_self_check(aiter, gpu, ran, fp8):
    spec = latent(16, fp8)
    assert attention_check.attention(aiter.attention(spec), gpu, spec, None, cache_of(spec, 0)) <= 1
    assert ran("qh16_m32x4") != fp8 and ran("qseqlen4") == (fp8 and gpu.arch == "gfx942")
    assert ran(ASSEMBLY)
