"""The integer formats at load, and the C products that read them."""

from dataclasses import replace

import pytest
import torch

from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.kernels.interface import ExpertChoice, ExpertWeights, Projection
from atom_plugin.quantised import Element, InputOrder, InputQuant, Quantised
from atom_plugin.weights.integers import INTEGER_FORMATS, to_int4
from tests.kernels.backends import CPU_TIERS, cpu_backend


@pytest.fixture(params=CPU_TIERS)
def backend(request):
    return cpu_backend(request.param)


def product(backend, weight, x):
    out = torch.empty(len(x), len(weight))
    backend.vocabulary(weight).logits(out, x)
    return out


def random(*shape, below=None):
    generator = torch.Generator().manual_seed(sum(shape))
    if below:
        return torch.randint(below, shape, generator=generator)
    return torch.randn(shape, generator=generator)


def whole_numbers(element, *shape, group, zero_points=False):
    """Weights whose products with small integers are exact in fp32."""
    *outer, inputs = shape
    codes = random(*outer, inputs // element.per_byte, below=256).byte()
    scales = 2.0 ** random(*outer, -(-inputs // (group or inputs)), below=2)
    zeros = random(*scales.shape, below=17).byte() if zero_points else None
    return Quantised(element, codes, scales, group, torch.float32, zero_points=zeros)


def rounding_to_bytes(weight):
    ones = torch.ones(*weight.shape[:-1], 1)
    return replace(weight, input_quant=InputQuant(Element.INT8), input_scales=ones)


@pytest.mark.parametrize("group", [32, 96, None])
@pytest.mark.parametrize(
    "element, zero_points", [(Element.INT8, False), (Element.INT4, False), (Element.INT4, True)]
)
def test_byte_products_are_exact_in_every_shape_of_tile(backend, element, zero_points, group):
    weight = rounding_to_bytes(
        whole_numbers(element, 150, 870, group=group, zero_points=zero_points)
    )
    x = random(40, 870, below=256) - 128.0
    wanted = (x.double() @ weight.dense().double().T).float()
    for rows in [*range(1, 13), 40]:
        assert torch.equal(product(backend, weight, x[:rows]), wanted[:rows])


@pytest.mark.parametrize("element", [Element.INT8, Element.INT4])
@pytest.mark.parametrize("in_bytes", [False, True])
def test_the_largest_products_do_not_overflow(backend, element, in_bytes):
    codes = torch.tensor([[0], [127], [128], [255]], dtype=torch.uint8).repeat(1, 512)
    weight = Quantised(element, codes, torch.ones(4, 1), None, torch.float32)
    x = torch.tensor([[-128.0], [127.0]]).repeat(1, weight.shape[1])
    found = product(backend, rounding_to_bytes(weight) if in_bytes else weight, x)
    torch.testing.assert_close(found, x @ weight.dense().T, atol=0, rtol=1e-6)


@pytest.mark.parametrize("element", [Element.FP8, Element.FP4])
def test_each_small_float_against_bf16_inputs(backend, element):
    """The BF16 instruction reads a subnormal as zero."""
    codes = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 16)
    scales = codes[:, :1] * 0 + 127 if element is Element.FP4 else torch.ones(256, 1)
    weight = Quantised(element, codes, scales, 32, torch.bfloat16)
    found = product(backend, weight, torch.eye(weight.shape[1], dtype=torch.bfloat16))
    torch.testing.assert_close(found.T, weight.dense(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("name", INTEGER_FORMATS)
def test_an_embedding_is_read_back_exactly(backend, name):
    weight, out = INTEGER_FORMATS[name].quantise(random(50, 202)), torch.empty(50, 202)
    backend.vocabulary(weight).embed(out, torch.arange(50))
    assert torch.equal(out, weight.dense())


def test_each_expert_takes_its_inputs_in_its_own_order(backend):
    def reordered(outputs, inputs):
        weight = whole_numbers(Element.INT4, 3, outputs, 128, group=32, zero_points=True)
        order = InputOrder(random(3, 128, below=inputs).int(), inputs)
        return replace(weight, scales=weight.scales / 100, input_order=order)

    gate, down, x = reordered(70, 100), reordered(100, 70), random(9, 100)
    choice = ExpertChoice(x, random(9, 2, below=3).int(), random(9, 2))
    found, wanted = torch.empty(2, 9, 100)
    backend.experts(ExpertWeights(*map(Projection, (gate, gate, down))))(found, x, choice)
    dense = (Projection(each.dense()) for each in (gate, gate, down))
    backend.experts(ExpertWeights(*dense))(wanted, x, choice)
    assert (found - wanted).abs().max() < 2**-12 * wanted.abs().max()


def test_an_input_order_is_checked():
    weight = whole_numbers(Element.INT4, 4, 32, group=32)
    with pytest.raises(ValueError, match="out of range"):
        order = InputOrder(torch.arange(1, 33, dtype=torch.int32), 32)
        CpuBackend().linear(Projection(replace(weight, input_order=order)))


def test_int4_loses_less_than_q4_0_and_keeps_each_groups_largest_weight():
    weight = random(2048, 32)
    peaks = weight.abs().argmax(1, keepdim=True)
    step = weight.gather(1, peaks) / -8
    q4_0, ours = (weight / step).round().clamp(max=7) * step, to_int4(weight).dense()
    assert (ours - weight).square().mean() < 0.9 * (q4_0 - weight).square().mean()
    # Only the scale's rounding to bf16 moves it.
    torch.testing.assert_close(ours.gather(1, peaks), weight.gather(1, peaks), atol=0, rtol=2**-8)


def test_int4_of_zeros_one_sign_and_tiny_weights():
    weight = torch.stack([torch.zeros(64), random(64).abs() + 9, random(64) * 1e-20])
    errors = (to_int4(weight).dense() - weight).abs().amax(1)
    assert (errors <= weight.abs().amax(1) / 5).all()


@pytest.mark.parametrize("name", INTEGER_FORMATS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_spoils_its_output(name, bad):
    weight = random(3, 128)
    weight[1, 7] = bad
    found = product(CpuBackend(), INTEGER_FORMATS[name].quantise(weight), random(1, 128))
    assert found.isfinite().tolist() == [[True, False, True]]
