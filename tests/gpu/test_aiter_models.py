"""What the large models need of AITER: products in the hardware's formats."""

import dataclasses

import pytest
import torch

from atom_plugin.kernels.aiter.backend import AiterBackend
from atom_plugin.kernels.aiter.calls import dense as dense_calls
from atom_plugin.kernels.aiter.quantised import in_hardware_format
from atom_plugin.kernels.interface import Unsupported
from atom_plugin.kernels.triton.backend import TritonBackend
from atom_plugin.kernels.verify import cases
from atom_plugin.kernels.verify.cases import Coding
from atom_plugin.kernels.verify.checked import CheckedBackend
from atom_plugin.quantised import Element, InputQuant, Quantised
from tests.gpu.test_aiter import INSTINCT
from tests.kernels.test_ops import check

pytestmark = pytest.mark.usefixtures("called")
MI300, MI350 = INSTINCT, dataclasses.replace(INSTINCT, arch="gfx950")
BF16 = torch.bfloat16


@pytest.mark.parametrize(
    "gpu, coding, call",
    [
        (MI300, "FP8 static", dense_calls.CHANNEL_GEMM),
        (MI350, "FP8 per token", dense_calls.CHANNEL_GEMM),
        (MI300, "INT8 per token", dense_calls.CHANNEL_GEMM),
        (MI300, "W8A8", dense_calls.BLOCK_GEMM),
        (MI300, "FP8 blocks", dense_calls.BLOCK_GEMM),
        (MI350, "FP8 powers of two", dense_calls.BLOCK_GEMM),
        (MI350, "MXFP4", dense_calls.MXFP4_GEMM),
    ],
    ids=lambda each: getattr(each, "arch", None),
)
def test_a_quantised_product(called, gpu, coding, call):
    check(
        cases.linear, AiterBackend(gpu), BF16, BF16, 5, 512, 48, True, coding=cases.CODINGS[coding]
    )
    assert called[call] == 1


@pytest.mark.parametrize(
    "coding, reason",
    [
        ("MXFP4", "no MXFP4 in hardware"),
        ("INT8 weights", "quantised as the"),
        ("INT4 weights", "INT4"),
        ("W4A8", "INT4"),
    ],
)
def test_what_the_hardware_lacks_is_left_to_triton(coding, reason):
    with pytest.raises(Unsupported, match=reason):
        cases.linear(AiterBackend(MI300), BF16, 5, 256, 48, coding=cases.CODINGS[coding])


def test_a_last_partial_group_is_left_to_triton():
    with pytest.raises(Unsupported, match="whole groups"):
        cases.linear(AiterBackend(MI300), BF16, 5, 160, 48, coding=cases.CODINGS["W8A8"])


@pytest.mark.parametrize("coding", ["INT4 reordered", "W4A8"])
def test_int4_passes_the_self_check_on_triton(coding):
    backend = CheckedBackend([AiterBackend(MI350), TritonBackend(MI350)], MI350, forced=True)
    coded = {"coding": cases.CODINGS[coding]}
    check(cases.linear, backend, BF16, BF16, 2, 96, 16, gated=True, **coded)
    check(cases.vocabulary, backend, BF16, BF16, 2, 16, 96, **coded)
    check(cases.experts, backend, BF16, BF16, 2, 64, 32, 3, 2, **coded)
    assert [each.backend.name for each in backend.choices.values()] == ["triton"] * 3


def test_each_kind_of_int4_has_a_self_check_of_its_own():
    backend, plain = CheckedBackend([TritonBackend(MI300)], MI300, forced=True), Coding(
        Element.INT4
    )
    changes = {}, {"zero_points": True}, {"reordered": True}, {"scale_dtype": BF16}
    for change in changes:
        cases.linear(backend, BF16, 1, 32, 16, coding=dataclasses.replace(plain, **change))
    assert len(backend.choices) == len(changes)


def test_every_fp8_code_keeps_its_value_on_gfx942():
    codes = torch.arange(256, dtype=torch.uint8)[None]
    weight = Quantised(Element.FP8, codes, torch.ones(1, 1), None, BF16, InputQuant(Element.FP8))
    native, scale = in_hardware_format(weight, MI300)
    assert native.dtype == torch.float8_e4m3fnuz
    torch.testing.assert_close(
        native.float() * scale, weight.dense(), atol=0, rtol=0, equal_nan=True
    )
