"""Every code point against its format's own library, on every back end."""

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from atom_plugin.contract import AttentionSpec, KVCache, Limits
from atom_plugin.kernels.interface import Projection
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.kernels.verify import paged_cases
from atom_plugin.quantised import Element, InputQuant, Quantised, identity_like
from tests.kernels.backends import CPU_TIERS, cpu_backend
from tests.quantised import with_quark

BYTES = torch.arange(256, dtype=torch.uint8)


@pytest.fixture(params=["reference", "triton", *CPU_TIERS])
def backend(request):
    if request.param == "triton":
        from tests.gpu import interpreter

        interpreter.install()
        from atom_plugin.kernels.gpu import INTERPRETER
        from atom_plugin.kernels.triton.backend import TritonBackend

        return TritonBackend(INTERPRETER)
    return ReferenceBackend() if request.param == "reference" else cpu_backend(request.param)


def same(found, wanted):
    torch.testing.assert_close(found, wanted.float(), atol=0, rtol=0, equal_nan=True)


def multiplied(backend, weight):
    """The matrix, as the product reads it."""
    out = torch.empty(weight.shape[::-1])
    backend.linear(Projection(weight))(out, torch.eye(weight.shape[1]))
    return out.T


@pytest.mark.parametrize(
    "element, stored", [(Element.FP8, torch.float8_e4m3fn), (Element.INT8, torch.int8)]
)
def test_each_byte(backend, element, stored):
    codes = BYTES[:, None].repeat(1, 2)
    weight = Quantised(element, codes, torch.ones(256, 1), None, torch.float32)
    same(multiplied(backend, weight), codes.view(stored))


@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("zero_points", [None, range(17)], ids=["symmetric", "zero points"])
def test_each_int4_code(backend, zero_points, scale_dtype):
    """In each half of a byte. The scales have all the digits that bf16 can hold."""
    zeros = torch.tensor(zero_points or [8], dtype=torch.uint8)[:, None]
    scales = (255 - torch.arange(len(zeros)))[:, None] / 1024
    low, high = torch.arange(16, dtype=torch.uint8), torch.arange(15, -1, -1, dtype=torch.uint8)
    weight = Quantised(
        Element.INT4,
        (low | high << 4).repeat(len(zeros), 1),
        scales.to(scale_dtype),
        32,
        torch.float32,
        zero_points=zeros if zero_points else None,
    )
    wanted = (torch.stack([low, high], dim=1).flatten().float() - zeros) * scales
    same(multiplied(backend, weight), wanted)
    embedded = torch.empty_like(wanted)
    backend.vocabulary(weight).embed(embedded, torch.arange(len(zeros)))
    same(embedded, wanted)


def test_each_mxfp4_byte_under_each_scale(backend):
    """But for the outermost scales, under which some values leave fp32's normal range."""
    codes, scales = BYTES.view(16, 16).repeat(252, 1), BYTES[2:254].repeat_interleave(16)[:, None]
    scales[scales == 253] = 252
    wanted = convert_moe_packed_tensors(codes[None, :, None], scales[None], dtype=torch.float32)
    same(multiplied(backend, Quantised(Element.FP4, codes, scales, 32, torch.float32)), wanted[0].T)


def test_the_outermost_mxfp4_scales(backend):
    scales, ones = torch.tensor([[0], [1], [253], [254], [255]], dtype=torch.uint8), 0x22
    weight = Quantised(Element.FP4, scales.new_full((5, 16), ones), scales, 32, torch.float32)
    out = torch.empty(1, 5)
    backend.linear(Projection(weight))(out, torch.eye(32)[:1])
    same(out, scales.T.contiguous().view(torch.float8_e8m0fnu))


@pytest.mark.slow
def test_each_mxfp4_byte_as_quark_reads_it(backend):
    found = load_file(with_quark.written() / "codes.record")
    ones = torch.full((16, 1), 127, dtype=torch.uint8)
    weight = Quantised(Element.FP4, found["codes"], ones, 32, torch.float32)
    same(multiplied(backend, weight), found["values"])


def test_inputs_are_rounded_as_torch_rounds_to_fp8(backend):
    """Every finite bf16, which includes every tie."""
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    x, ones = x.nan_to_num(0).view(-1, 256), torch.ones(1, 1)
    like = Quantised(Element.FP8, BYTES[None], ones, None, x.dtype, InputQuant(Element.FP8), ones)
    out = torch.empty_like(x)
    backend.linear(Projection(identity_like(like)))(out, x)
    same(out, x.clamp(-448, 448).to(torch.float8_e4m3fn))


def test_each_fp8_value_passes_through_the_cache(backend):
    spec = AttentionSpec(1, 1, 256, 1.0, torch.float32, fp8=True)
    op, values = backend.attention(spec), BYTES.view(torch.float8_e4m3fn).float()[None]
    batch, blocks = paged_cases.paged_batch([(0, 1)], paged_cases.VLLM_PAGING, backend.device)
    plan, cache = op.new_plan(Limits(1, 1, 1)), KVCache.within(
        BYTES.new_zeros(blocks, 1, 16, 512), spec
    )
    plan.update(batch)
    out, zeros = torch.zeros(2, 1, 256)
    op.rotate_and_cache(zeros, zeros, values, None, cache, plan)
    op.run(out, zeros, cache, plan)
    same(out, values)
