"""The shared tests of every op on the machine code of our Triton kernels, then real heads."""

import pytest
import torch

from atom_plugin.contract import AttentionSpec, ExpandedHead, KVCache
from atom_plugin.kernels.aiter import layout
from atom_plugin.kernels.triton.attention import TritonAttention
from atom_plugin.kernels.triton.backend import TritonBackend
from atom_plugin.kernels.verify import attention_check, cases, paged_cases
from atom_plugin.kernels.verify.measure import CPU, REFERENCE
from tests.gpu.test_expanded import check_expanded
from tests.kernels.test_ops import BATCHES, VERIFY_STEPS, Ops, check

BF16 = torch.bfloat16


@pytest.fixture
def backend(gpu):
    return TritonBackend(gpu)


class TestTriton(Ops):
    pass


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_llamas_heads(backend, fp8):
    spec = AttentionSpec(8, 2, 128, 128**-0.5, BF16, fp8=fp8, cache_scales=(0.7, 0.5))
    check(paged_cases.attention, backend, BF16, spec, [*BATCHES["ragged"], (1100, 1)])


@pytest.mark.parametrize("pack", [None, layout.PACK], ids=["plain", "shuffled"])
def test_verifying_with_llamas_heads(gpu, ran, pack):
    spec, step = AttentionSpec(16, 2, 128, 128**-0.5, BF16), [*VERIFY_STEPS["ragged"], (1100, 5)]
    found, wanted = (
        attention_check.attend(op, CPU, spec, step, paged_cases.VLLM_PAGING, dense_cache(spec))
        for op in (TritonAttention(spec, gpu, pack), REFERENCE.attention(spec))
    )
    assert cases.error(found, wanted) <= cases.TOLERANCE[BF16]
    assert ran("decode") and ran("merge") and not ran("prefill")


def dense_cache(spec):
    return KVCache(*torch.empty((2, 512, spec.kv_heads, 16, spec.head_dim), dtype=spec.dtype))


@pytest.mark.parametrize(
    "head, fp8",
    [(ExpandedHead(192, 128), True), (ExpandedHead(256, 256), False)],
    ids=["DeepSeek", "GLM-5"],
)
def test_expanded_latent_prefill(backend, ran, head, fp8):
    options = {"fp8": fp8, "cache_scales": (0.7, 0.7), "expanded": head}
    spec = AttentionSpec(2, 1, 576, 0.07, BF16, latent=512, **options)
    check_expanded(backend.attention(spec), spec, attention_check.EXPANDED_STEP)
    assert ran("gather_latents") and ran("attend_expanded")
