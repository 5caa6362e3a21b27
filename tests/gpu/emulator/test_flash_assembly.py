"""AITER's flash attention in assembly, which our adapter calls for DeepSeek's prefill."""

import pytest
import torch

from atom_plugin.contract import AttentionSpec, ExpandedHead
from atom_plugin.kernels.verify import attention_check
from tests.gpu.test_expanded import check_expanded

pytestmark = [pytest.mark.only_on("gfx942", "gfx950"), pytest.mark.usefixtures("checkout")]
STEPS = {"in pieces": attention_check.EXPANDED_STEP, "long": [(0, 300), (20, 129)]}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("heads, fp8", [(8, False), (3, True)])
def test_expanded_latent_prefill(aiter, ran, monkeypatch, heads, fp8, step):
    monkeypatch.setenv("AITER_DISABLE_FMHA_OPUS", "1")  # a HIP kernel, which gfx950 prefers
    options = {"fp8": fp8, "cache_scales": (0.7, 0.7), "expanded": ExpandedHead(192, 128)}
    spec = AttentionSpec(heads, 1, 576, 0.07, torch.bfloat16, latent=512, **options)
    check_expanded(aiter.attention(spec), spec, STEPS[step])
    assert ran("fmha_fwd_hd192")
