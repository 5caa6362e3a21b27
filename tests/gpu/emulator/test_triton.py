"""The shared tests of every op on the machine code of our Triton kernels, then real heads."""

import pytest
import torch

from atom_plugin.contract import AttentionSpec, ExpandedHead
from atom_plugin.kernels.triton.backend import TritonBackend
from atom_plugin.kernels.verify import attention_check, paged_cases
from tests.gpu.test_expanded import check_expanded
from tests.kernels.test_ops import BATCHES, Ops, check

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
