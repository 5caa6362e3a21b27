"""Quantised linear layers on shuffled weights, and the norm that quantises their input."""

import dataclasses

import pytest
import torch

from atom_plugin.kernels.aiter.backend import AiterBackend
from atom_plugin.kernels.aiter.calls import dense as dense_calls
from atom_plugin.kernels.triton import quantiser
from atom_plugin.kernels.triton.backend import TritonBackend
from atom_plugin.kernels.verify import cases
from atom_plugin.kernels.verify.checked import CheckedBackend
from tests.gpu.stand_ins import gemms
from tests.gpu.test_aiter import INSTINCT
from tests.kernels.test_ops import REFERENCE

pytestmark = pytest.mark.usefixtures("called")
MI300, MI350 = INSTINCT, dataclasses.replace(INSTINCT, arch="gfx950")
BF16, INPUTS = torch.bfloat16, 768


def projection(coding, outputs=384, shared_scales=True):
    made = cases.Inputs(REFERENCE, BF16).projection(
        outputs, INPUTS, True, coding=cases.CODINGS[coding]
    )
    if made.weight.group == 128 and shared_scales:
        scales = made.weight.scales
        scales.copy_(scales[::128].repeat_interleave(128, dim=0)[:outputs])
    return made


def rows(*shape):
    return cases.Inputs(REFERENCE, BF16).normal(*shape, INPUTS)


def check_product(gpu, weights, tokens=3):
    found, wanted = torch.zeros(2, tokens, len(weights.weight), dtype=BF16)
    AiterBackend(gpu).linear(weights)(found, rows(tokens))
    REFERENCE.linear(weights)(wanted, rows(tokens))
    assert cases.error([found], [wanted]) <= cases.TOLERANCE[BF16]


@pytest.mark.parametrize(
    "gpu, coding, outputs, call",
    [
        (MI300, "FP8 static", 384, dense_calls.SHUFFLED_CHANNEL_CK),
        (MI350, "FP8 per token", 384, dense_calls.SHUFFLED_CHANNEL_CK),
        (MI300, "FP8 blocks", 192, dense_calls.SHUFFLED_BLOCK_CK),
        (MI350, "FP8 powers of two", 384, dense_calls.SHUFFLED_BLOCK_CK),
        (MI350, "MXFP4", 96, dense_calls.FP4_ASSEMBLY),
    ],
    ids=lambda each: getattr(each, "arch", None),
)
def test_pypis_release(called, gpu, coding, outputs, call):
    check_product(gpu, projection(coding, outputs))
    assert called[call] == 1


@pytest.mark.parametrize(
    "coding, tuned, call",
    [
        ("FP8 per token", None, dense_calls.SHUFFLED_CHANNEL_SPLIT_CK),
        ("FP8 per token", {"libtype": "ck"}, dense_calls.SHUFFLED_CHANNEL_SPLIT_CK),
        ("FP8 per token", {"libtype": "cktile"}, dense_calls.SHUFFLED_CHANNEL_CKTILE),
        ("FP8 per token", {"libtype": "flydsl"}, dense_calls.SHUFFLED_CHANNEL_FLYDSL),
        ("FP8 blocks", None, dense_calls.SHUFFLED_BLOCK_GEMM),
        ("MXFP4", {"kernelName": "_ZN5aiter"}, dense_calls.FP4_ASSEMBLY),
        ("MXFP4", {"kernelName": "a4w4_blockscale_256x32"}, dense_calls.FP4_NAMED_CK),
    ],
)
def test_a_newer_release_runs_its_tuned_kernel(
    newer_aiter, called, monkeypatch, coding, tuned, call
):
    monkeypatch.setitem(gemms.TUNED, 3, tuned and {"splitK": 0, **tuned})
    check_product(MI350, projection(coding))
    assert called[call] == 1


def test_what_cannot_be_shuffled_stays_on_aiters_triton_kernel(called, monkeypatch):
    check_product(MI350, projection("FP8 blocks", 64, shared_scales=False), tokens=1)
    monkeypatch.setattr(torch.version, "hip", "7.0.51831-a3e329ad8")
    check_product(MI350, projection("FP8 blocks", 64), tokens=1)
    assert called == {dense_calls.BLOCK_GEMM: 2}


@pytest.mark.parametrize("coding, tokens", [("FP8 blocks", 1), ("FP8 per token", 1), ("MXFP4", 64)])
def test_the_gemm_writes_into_the_callers_buffer(newer_aiter, monkeypatch, coding, tokens):
    written, ck = [], gemms._fp8_operands
    fp4 = gemms._fp4_ck
    monkeypatch.setattr(gemms, "_fp8_operands", lambda *a: (written.append(a[-1]), ck(*a))[1])
    monkeypatch.setattr(gemms, "_fp4_ck", lambda *a: (written.append(a[-1]), fp4(*a))[1])
    weights = projection(coding)
    out, wanted = torch.zeros(2, tokens, 384, dtype=BF16)
    AiterBackend(MI350).linear(weights)(out, rows(tokens))
    REFERENCE.linear(weights)(wanted, rows(tokens))
    assert len(written) == 1 and written[0] is out
    assert cases.error([out], [wanted]) <= cases.TOLERANCE[BF16]


@pytest.mark.parametrize("coding", ["FP8 blocks", "INT8 per token", "MXFP4"])
def test_nan_reaches_its_own_token_alone(coding):
    x, out = rows(2), torch.zeros(2, 64, dtype=BF16)
    x[1, 700] = torch.nan
    AiterBackend(MI350).linear(projection(coding, 64))(out, x)
    assert out[0].isfinite().all() and out[1].isnan().all()


@pytest.fixture
def launches(monkeypatch):
    """Whether each launch of the quantiser also normalised."""
    launch, seen = quantiser.Quantiser._launch, []

    def noting(self, x, norm):
        seen.append(norm.weight is not None)
        return launch(self, x, norm)

    monkeypatch.setattr(quantiser.Quantiser, "_launch", noting)
    return seen


@pytest.mark.parametrize(
    "gpu, coding",
    [(MI300, "FP8 blocks"), (MI300, "FP8 static"), (MI350, "FP8 per token"), (MI350, "MXFP4")],
    ids=lambda each: getattr(each, "arch", None),
)
def test_a_norm_quantises_for_the_product_after_it(launches, gpu, coding):
    backend, gain = AiterBackend(gpu), rows()
    linear = backend.linear(projection(coding))
    normed, x, residual = found = rows(3, 3)
    fused, apart = torch.zeros(2, 3, 384, dtype=BF16)
    backend.quantising_norm(linear, gain, 1e-6)(normed, x, residual)
    linear(fused, normed)
    assert launches == [True]
    linear(apart, normed)
    assert launches == [True, False] and torch.equal(fused, apart)
    REFERENCE.norm(gain, 1e-6)(*(wanted := rows(3, 3)))
    assert cases.error([found], [wanted]) <= cases.TOLERANCE[BF16]


def test_another_input_does_not_get_the_norms_codes(launches):
    backend, (normed, x) = AiterBackend(MI350), rows(2, 1)
    linear, out = backend.linear(projection("FP8 per token")), torch.zeros(1, 384, dtype=BF16)
    backend.quantising_norm(linear, rows(), 1e-6)(normed, x)
    linear(out, x)
    assert launches == [True, False]


def checked(gpu):
    return CheckedBackend([AiterBackend(gpu), TritonBackend(gpu)], gpu, forced=False)


def chosen(backend):
    return {name.split("(")[0]: each.backend.name for name, each in backend.choices.items()}


@pytest.mark.parametrize("wrong, wanted", [(False, "aiter"), (True, "triton")])
def test_the_self_check_of_the_fused_norm(monkeypatch, wrong, wanted):
    launch = quantiser.Quantiser._launch

    def faulty(self, x, norm):
        codes, scales = launch(self, x, norm)
        return quantiser.Codes(codes, scales * 1.2 if norm.weight is not None else scales)

    if wrong:
        monkeypatch.setattr(quantiser.Quantiser, "_launch", faulty)
    backend, half = checked(MI350), projection("FP8 blocks", 128)
    backend.quantising_norm(backend.gated_linear(half, half), rows(), 1e-6)
    assert chosen(backend) == {"gated_linear": "aiter", "quantising_norm": wanted}


def test_the_self_check_reaches_a_prompts_kernel(monkeypatch):
    """CK's block GEMM is known to give NaN only past a thousand rows, on some builds."""
    operands = gemms._fp8_operands

    def faulty(*arguments):
        x, weight = operands(*arguments)
        x[30:31] = torch.nan
        return x, weight

    monkeypatch.setattr(gemms, "_fp8_operands", faulty)
    (backend := checked(MI350)).linear(projection("FP8 blocks", 64))
    assert chosen(backend) == {"linear": "triton"}
