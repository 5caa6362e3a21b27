"""AITER's Triton kernels for attention, the indexer and the norm, through our adapters."""

import pytest
import torch

from atom_plugin.contract import AttentionSpec
from atom_plugin.kernels.verify import attention_check, cases, paged_cases
from atom_plugin.kernels.verify.measure import CPU, REFERENCE
from tests.kernels.test_ops import check

BF16 = torch.bfloat16
STEPS = {
    "mixed": [(0, 5), (70, 1), (30, 37)],
    "decodes": [(600, 1), (0, 1), (16, 1)],
    "verify": [(510, 4), (0, 4), (15, 2)],
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "options",
    [{}, {"fp8": True, "cache_scales": (0.7, 0.5)}, {"sliding_window": 20}],
    ids=["bf16", "fp8", "window and sinks"],
)
def test_unified_attention(aiter, ran, options, step):
    """With GPT-OSS's heads. Unused slots hold NaN."""
    spec = AttentionSpec(8, 1, 64, 0.125, BF16, **options)
    sinks = torch.linspace(-2, 4, spec.heads) if spec.sliding_window else None
    found, wanted = (
        attention_check.attend(
            each.attention(spec, sinks), CPU, spec, STEPS[step], paged_cases.VLLM_PAGING
        )
        for each in (aiter, REFERENCE)
    )
    assert cases.error(found, wanted) <= cases.TOLERANCE[BF16]
    assert ran("unified_attention") and ran("rope_reshape_and_cache") != spec.fp8


@pytest.mark.only_on("gfx942", "gfx950")
def test_the_fp8_indexer(aiter, ran):
    spec = AttentionSpec(32, 1, 128, 1.0, BF16, latent=0, index_topk=64, fp8=True)
    op, step = aiter.indexer(spec), [(100, 1), (226, 10), (0, 70)]
    op._top_k = None  # a HIP kernel, and so ours chooses
    found, wanted = (
        paged_cases.selection(each, CPU, spec, step) for each in (op, REFERENCE.indexer(spec))
    )
    assert torch.equal(found, wanted)
    assert ran("fp8_mqa_logits")


@pytest.mark.only_on("gfx1201")
def test_the_norm(aiter, ran):
    check(cases.norm, aiter, BF16, BF16, 19, 576, True)
    assert ran("rmsnorm")
