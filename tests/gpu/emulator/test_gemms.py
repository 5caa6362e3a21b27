"""Quantised linear layers: our quantiser's kernel, then AITER's Triton kernels or its assembly."""

import importlib

import pytest
import torch

from atom_plugin.kernels.aiter import gemms, linear
from atom_plugin.kernels.verify import cases
from atom_plugin.kernels.verify.measure import REFERENCE, normal

pytestmark = pytest.mark.only_on("gfx942", "gfx950")
BF16, INPUTS = torch.bfloat16, 1024
MXFP4 = pytest.param("MXFP4", marks=pytest.mark.only_on("gfx950"))


def projection(coding, outputs):
    make = cases.Inputs(REFERENCE, BF16)
    made = make.projection(outputs, INPUTS, False, coding=cases.CODINGS[coding])
    if made.weight.group == 128:  # blocks of 128 x 128
        scales = made.weight.scales
        scales.copy_(scales[::128].repeat_interleave(128, dim=0)[:outputs])
    return made


def check_product(aiter, coding, tokens, outputs=384):
    weights, x = projection(coding, outputs), normal(BF16, tokens, INPUTS)
    found, wanted = (torch.full((tokens, outputs), torch.nan, dtype=BF16) for _ in range(2))
    aiter.linear(weights)(found, x)
    REFERENCE.linear(weights)(wanted, x)
    assert cases.error([found], [wanted]) <= cases.TOLERANCE[BF16]


@pytest.fixture
def unshuffled(monkeypatch):
    monkeypatch.setattr(
        linear, "best_gemm", lambda weight, native, arch: gemms.UnshuffledGemm(weight, native)
    )


@pytest.mark.usefixtures("unshuffled")
@pytest.mark.parametrize(
    "coding", ["FP8 static", "FP8 per token", "FP8 blocks", "INT8 per token", "W8A8", MXFP4]
)
def test_aiters_triton_kernels(aiter, ran, coding):
    check_product(aiter, coding, 19)
    assert ran("_gemm_a")


@pytest.mark.usefixtures("unshuffled")
@pytest.mark.parametrize("coding", ["FP8 blocks", "FP8 per token", MXFP4])
def test_a_norm_quantises_for_the_product_after_it(aiter, coding):
    product, gain = aiter.linear(projection(coding, 128)), normal(BF16, INPUTS)
    normed, x, residual = found = normal(BF16, 3, 19, INPUTS)
    fused, apart = torch.zeros(2, 19, 128, dtype=BF16)
    aiter.quantising_norm(product, gain, 1e-6)(normed, x, residual)
    product(fused, normed)
    product(apart, normed)
    assert torch.equal(fused, apart)
    REFERENCE.norm(gain, 1e-6)(*(wanted := normal(BF16, 3, 19, INPUTS)))
    assert cases.error([found], [wanted]) <= cases.TOLERANCE[BF16]


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize("coding", ["FP8 blocks", "FP8 powers of two"])
@pytest.mark.parametrize("tokens, tile, splits", [(1, 32, 1), (19, 48, 2), (150, 128, 1)])
def test_the_fp8_assembly(aiter, ran, monkeypatch, coding, tokens, tile, splits):
    """AITER takes it only for shapes whose tuning names it, so here every shape's does."""
    name = f"fp8gemm_bf16_blockscale_BpreShuffle_{tile}x128"
    tuned = {"libtype": "asm", "kernelName": f"_ZN5aiter{len(name)}{name}E", "splitK": splits}
    ops = importlib.import_module("aiter.ops.gemm_op_a8w8")
    monkeypatch.setattr(ops, "get_CKGEMM_config", lambda *shape: tuned)
    check_product(aiter, coding, tokens)
    assert ran(name)


@pytest.mark.only_on("gfx950")
@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize("tokens, outputs", [(1, 96), (19, 384), (64, 2112), (300, 544)])
def test_the_fp4_assembly(aiter, ran, tokens, outputs):
    check_product(aiter, "MXFP4", tokens, outputs)
    assert ran("f4gemm")
