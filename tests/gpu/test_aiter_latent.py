"""Latent attention and the indexer on AITER, whose compiled kernels are stood in for."""

from dataclasses import replace

import pytest
import torch

from atom_plugin.contract import AttentionSpec, ExpandedHead, KVCache, Limits
from atom_plugin.kernels.aiter import latent_assembly
from atom_plugin.kernels.aiter.backend import AiterBackend
from atom_plugin.kernels.aiter.calls import attention as attention_calls
from atom_plugin.kernels.interface import Unsupported
from atom_plugin.kernels.triton import indexer
from atom_plugin.kernels.verify import attention_check, cases, paged_cases
from tests.gpu import aiter_bypass
from tests.gpu.test_aiter_attention import BF16, CPU, MI300, MI350
from tests.gpu.test_expanded import check_expanded
from tests.kernels.test_ops import REFERENCE

pytestmark = pytest.mark.usefixtures("called")
FP8 = {"fp8": True, "cache_scales": (0.7, 0.7)}
FIRST_STAGE = attention_calls.LATENT_DECODE.name
CROWD = [(0, 3), (70, 1), (5, 0), (18, 1)]  # too many rows for their keys to be split
FEW = [(300, 1)]  # the padding's splits, and one of its own in FP8, get no keys


def latent(heads, **options):
    return AttentionSpec(heads, 1, 576, 0.1, BF16, latent=512, **options)


def launches_of_assembly(gpu, spec, step, paging=paged_cases.VLLM_PAGING, within=None):
    """Checks the result too. The cache's unused slots hold NaN."""
    before = aiter_bypass.native_calls[FIRST_STAGE]
    op, reference = AiterBackend(gpu).attention(spec), REFERENCE.attention(spec)
    found, _ = attention_check.attend(op, CPU, spec, step, paging, within, spec.fp8)
    wanted, _ = attention_check.attend(reference, CPU, spec, step, paging, None, spec.fp8)
    bound = attention_check.FP8_WEIGHTS_TOLERANCE if spec.fp8 else cases.TOLERANCE[BF16]
    assert cases.error([found], [wanted]) <= bound
    return aiter_bypass.native_calls[FIRST_STAGE] - before


@pytest.mark.parametrize(
    "gpu, spec, step",
    [
        (MI300, latent(8, **FP8), FEW),
        (MI350, latent(32, index_topk=20, **FP8), CROWD),
        (MI300, latent(16), CROWD),
    ],
)
def test_the_assembly(gpu, spec, step):
    assert launches_of_assembly(gpu, spec, step) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("newer_aiter")
@pytest.mark.parametrize("step", [CROWD, FEW], ids=["crowd", "few"])
@pytest.mark.parametrize("index_topk", [None, 140])
@pytest.mark.parametrize("cache", [{}, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize("heads", [8, 16, 32, 128])
def test_the_assembly_of_a_newer_release(called, heads, cache, index_topk, step):
    spec = latent(heads, index_topk=index_topk, **cache)
    assert launches_of_assembly(MI300, spec, step, paged_cases.SGLANG_PAGING) == 1
    assert called == {attention_calls.LATENT_DECODE: 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "gpu, spec, step, width",
    [
        (MI350, latent(16), [(130, 8)], 8),
        (MI350, latent(8), [(15, 2), (0, 2)], 2),
        (MI300, latent(16, **FP8), [(130, 2)], 3),
        (MI300, latent(16, **FP8), [(3, 5)], 1),
        (MI350, latent(16, **FP8), [(3, 4)], 1),
        (MI350, latent(32), [(3, 2)], 1),
        (MI350, latent(16, index_topk=4), [(3, 2)], 1),
        (MI350, latent(16), [(0, 5), (3, 1), (4, 1)], 1),
    ],
)
def test_which_verify_steps_go_by_sequence(monkeypatch, gpu, spec, step, width):
    attend, widths = attention_calls.find_latent_decode(), []

    def noting(**keywords):
        widths.append(keywords["max_seqlen_q"])
        attend(**keywords)

    monkeypatch.setattr(attention_calls, "find_latent_decode", lambda: noting)
    assert launches_of_assembly(gpu, spec, step) == 1 and widths == [width]


def test_drafts_past_the_end_of_the_context_hide_no_keys(monkeypatch):
    monkeypatch.setattr(attention_check, "Limits", lambda *step: Limits(*step[:2], context=4))
    assert launches_of_assembly(MI300, latent(16), [(3, 3)]) == 1


@pytest.mark.slow
def test_a_verify_step_whose_lists_do_not_fit_is_taken_in_waves(monkeypatch):
    monkeypatch.setattr(latent_assembly, "_MOST_SLOTS", 20)
    assert launches_of_assembly(MI300, latent(16), [(18, 2)]) == 3


def test_tokens_are_taken_in_waves_whose_lists_fit(monkeypatch):
    monkeypatch.setattr(latent_assembly, "_MOST_SLOTS", 2 * 20)
    assert launches_of_assembly(MI300, latent(16, index_topk=20), CROWD) == 3


def test_nan_in_slot_0_reaches_no_row():
    spec = latent(16)
    cache = KVCache.within(torch.full((40, 1, 16, 576), torch.nan, dtype=BF16), spec)
    assert launches_of_assembly(MI300, spec, [(9, 1)], within=cache) == 1


@pytest.mark.parametrize("blocks, by_assembly", [(2**32 // 18432, 1), (2**32 // 18432 + 1, 0)])
def test_the_assembly_gets_no_cache_past_4_gib(blocks, by_assembly):
    spec = latent(16)
    cache = KVCache.within(torch.empty((blocks, 1, 16, 576), dtype=BF16), spec)  # never all touched
    assert launches_of_assembly(MI300, spec, [(15, 1)], within=cache) == by_assembly


def test_other_sizes_are_left_to_triton():
    with pytest.raises(Unsupported, match=r"heads of 512 \+ 64"):
        AiterBackend(MI300).attention(AttentionSpec(16, 1, 48, 0.15, BF16, latent=32))


@pytest.mark.parametrize("head, cache", [((192, 128), FP8), ((256, 256), {})], ids=["R1", "GLM-5"])
def test_prefill_is_flash_attention(called, head, cache):
    spec = latent(2, expanded=ExpandedHead(*head), **cache)
    op = AiterBackend(MI300).attention(spec)
    assert check_expanded(op, spec, attention_check.EXPANDED_STEP) == [
        slice(33, 34),
        slice(214, 215),
    ]
    assert called == {attention_calls.FLASH_ATTENTION: 3}
    memory = torch.empty((9, 1, 16, 576), dtype=spec.cache_dtype, device="meta")
    names = "aiter flash_attn_varlen_func", "aiter mla_decode_stage1_asm_fwd"
    assert op.kernels(KVCache.within(memory, spec)) == names


INDEXER = AttentionSpec(16, 1, 32, 1.0, BF16, latent=0, index_topk=20, fp8=True)


@pytest.mark.parametrize("gpu", [MI300, MI350], ids=lambda gpu: gpu.arch)
@pytest.mark.parametrize("is_newer", [False, True])
def test_the_fp8_indexer(called, monkeypatch, gpu, is_newer):
    """Only a newer release has a top-k that every rank is sure to settle alike."""
    monkeypatch.setattr(indexer, "_MOST_SCORES", 6 * 144)
    if is_newer:
        aiter_bypass.as_newer_release(monkeypatch)
    step = [(40, 1), (126, 10), (0, 9)]
    found, wanted = (
        paged_cases.selection(each.indexer(INDEXER), CPU, INDEXER, step)
        for each in (AiterBackend(gpu), REFERENCE)
    )
    assert torch.equal(found, wanted)
    assert (called[attention_calls.INDEX_SCORES], called[attention_calls.TOP_K]) == (
        2,
        3 * is_newer,
    )


def test_a_16_bit_indexer_is_left_to_triton_by_an_older_release():
    with pytest.raises(Unsupported, match="no ordered top-k"):
        AiterBackend(MI300).indexer(replace(INDEXER, fp8=False))
