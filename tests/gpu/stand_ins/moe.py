"""Routing, and `fused_moe` with the layouts, rounding and choice of kernels of AITER's source.

PyPI's release and the newer ones differ in each. Nothing here uses our reference.
"""

import enum
import functools
import inspect
import os
import sys

import torch

from atom_plugin.kernels.aiter.calls import moe as moe_calls
from tests.gpu.stand_ins import require_dense_16_bit
from tests.gpu.stand_ins.shuffle import unshuffled_scales, unshuffled_weight

QuantType = enum.Enum("QuantType", "No per_Tensor per_Token per_1x32 per_1x128", start=0)
ActivationType = enum.Enum("ActivationType", "Silu Gelu Swiglu", start=0)
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

# As AITER's tables do, this names an MXFP4 kernel for a power of two of tokens: "fused", which
# rounds the intermediate as it makes it, or "split-K", which multiplies in 16 bits.
tuned_kernels = {}


def _softmax_routing(topk_weights, topk_indices, token_expert_indices, gating_output, need_renorm):
    _require_routing_buffers(topk_weights, topk_indices, gating_output)
    assert token_expert_indices.shape == topk_indices.shape
    ids = _best(gating_output, topk_indices.shape[1])
    weights = gating_output.softmax(-1).gather(1, ids)
    topk_indices.copy_(ids)
    topk_weights.copy_(weights / weights.sum(-1, keepdim=True) if need_renorm else weights)


def _sigmoid_routing(
    gating_output,
    correction_bias,
    topk_weights,
    topk_ids,
    num_expert_group,
    topk_group,
    need_renorm,
    routed_scaling_factor=1.0,
):
    _require_routing_buffers(topk_weights, topk_ids, gating_output)
    assert correction_bias.dtype == gating_output.dtype
    assert topk_weights.stride(0) == topk_ids.stride(0)
    assert num_expert_group in (1, 2, 4, 8) and 1 <= topk_group <= num_expert_group
    if len(gating_output) > 212 * 4:  # the interpreter has four compute units
        assert need_renorm and gating_output.shape[1] // num_expert_group <= 32
    scores = gating_output.sigmoid()
    keys = (scores + correction_bias).unflatten(1, (num_expert_group, -1))
    if num_expert_group > 1:
        ranked = _best(keys.topk(2).values.sum(-1), num_expert_group)
        keys[torch.arange(len(keys))[:, None], ranked[:, topk_group:]] = -torch.inf
    ids = _best(keys.flatten(1), topk_ids.shape[1])
    weights = scores.gather(1, ids)
    total = weights.sum(-1, keepdim=True) if need_renorm else 1
    topk_ids.copy_(ids)
    topk_weights.copy_(weights * routed_scaling_factor / total)


def _require_routing_buffers(weights, ids, scores):
    assert len(scores) and scores.is_contiguous() and weights.stride(1) == ids.stride(1) == 1
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)


def _best(keys, count):
    return keys.argsort(descending=True, stable=True)[:, :count]


def _fused_experts(
    hidden_states,
    w1,
    w2,
    topk_weight,
    topk_ids,
    expert_mask=None,
    activation=ActivationType.Silu,
    quant_type=QuantType.No,
    w1_scale=None,
    w2_scale=None,
    hidden_pad=0,
    intermediate_pad=0,
    bias1=None,
    bias2=None,
    gate_mode="separated",
    output=None,
):
    """w1 is each expert's gate, then its up projection."""
    x, (count, hidden, _), inner = hidden_states, w2.shape, w1.shape[1] // 2
    require_dense_16_bit(x)
    assert x.shape[1] == hidden and topk_weight.is_contiguous() and topk_ids.is_contiguous()
    assert (topk_weight.dtype, topk_ids.dtype) == (torch.float32, torch.int32)
    held = torch.ones(count, dtype=torch.int32) if expert_mask is None else expert_mask
    assert held.dtype == torch.int32 and held.sum() == count
    assert topk_ids.min() >= 0 and topk_ids.max() < len(held)
    topk_ids = torch.where(held.bool(), held.cumsum(0) - 1, -1)[topk_ids]
    clamped = activation is ActivationType.Swiglu
    _require_whole_tiles(hidden, inner, quant_type, clamped)
    interleaved = gate_mode == "interleave" if _is_newer_release() else clamped
    if clamped:
        assert quant_type is QuantType.per_1x32 and x.dtype == torch.bfloat16
        assert all(bias is None or bias.dtype == torch.float32 for bias in (bias1, bias2))
    else:
        bias1 = bias2 = None  # its other kernels ignore them
    gate_up = _reader(w1, w1_scale, quant_type, interleaved)
    down = _reader(w2, w2_scale, quant_type, interleaved=False)
    round_input, round_inner = _rounding(len(x), w1.dtype, quant_type, clamped, interleaved)
    read, made = hidden - hidden_pad // 128 * 128, inner - intermediate_pad // 64 * 64

    if output is None:
        output = torch.empty_like(x)
    assert (output.shape, output.dtype) == (x.shape, x.dtype) and output.is_contiguous()
    assert output.data_ptr() != x.data_ptr()
    rounded = round_input(x.float())
    output.zero_()
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        tokens, slots = (topk_ids == expert).nonzero(as_tuple=True)
        both = rounded[tokens, :read] @ gate_up(expert)[:, :read].T
        gate, up = (both if bias1 is None else both + bias1[expert]).chunk(2, dim=1)
        gated = _swiglu(gate, up) if clamped else gate * gate.sigmoid() * up
        result = round_inner(gated.to(x.dtype).float())[:, :made] @ down(expert)[:, :made].T
        result = result if bias2 is None else result + bias2[expert]
        # The experts' results are added by atomics, in 16 bits.
        output[tokens] += (result * topk_weight[tokens, slots, None]).to(x.dtype)
    return output


def _swiglu(gate, up):
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


def _is_newer_release():
    return "gate_mode" in inspect.signature(sys.modules["aiter.fused_moe"].fused_moe).parameters


def _require_whole_tiles(hidden, inner, quant_type, clamped):
    assert not hidden % (128 if quant_type is QuantType.No else 256)
    if quant_type is QuantType.per_1x32:
        assert not inner % (128 if _is_newer_release() and not clamped else 256)
    elif quant_type is QuantType.per_1x128 or not _is_newer_release():
        assert not inner % 128
    else:
        assert not inner % 128 or inner == 192


def _reader(weight, scales, quant_type, interleaved):
    """Gives an expert's matrix in fp32."""
    assert weight.is_shuffled
    count, outputs, _ = weight.shape
    if quant_type is QuantType.No:
        require_dense_16_bit(weight)
        return lambda expert: unshuffled_weight(weight[expert]).float()
    assert scales.is_contiguous()
    if quant_type is QuantType.per_1x32:
        assert (weight.dtype, scales.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
        exponents = unshuffled_scales(scales)[: count * outputs].unflatten(0, (count, outputs))
        return lambda expert: _mxfp4_matrix(weight[expert], exponents[expert], interleaved)
    assert scales.dtype == torch.float32
    block = (128, 128) if quant_type is QuantType.per_1x128 else (1, weight.shape[2])
    assert scales.shape == (count, outputs // block[0], weight.shape[2] // block[1])
    return lambda expert: unshuffled_weight(weight[expert]).float() * torch.kron(
        scales[expert], torch.ones(block)
    )


def _mxfp4_matrix(weight, exponents, interleaved):
    pairs = unshuffled_weight(weight).view(torch.uint8).int()
    codes = torch.stack([pairs % 16, pairs // 16], dim=-1).flatten(1)
    values = torch.cat([_FP4, -_FP4])[codes].unflatten(1, (-1, 32))
    matrix = (values * 2.0 ** (exponents[:, : values.shape[1], None] - 127.0)).flatten(1)
    # Interleaved, 16 outputs of the gate are followed by the same 16 of the up projection.
    return matrix.unflatten(0, (-1, 2, 16)).transpose(0, 1).flatten(0, 2) if interleaved else matrix


def _rounding(tokens, weight_dtype, quant_type, clamped, interleaved):
    """Of the input, and of the intermediate."""
    if quant_type is QuantType.No:
        return _unrounded, _unrounded
    if quant_type is not QuantType.per_1x32:
        group = 128 if quant_type is QuantType.per_1x128 else None
        fp8 = functools.partial(_to_fp8, dtype=weight_dtype, group=group)
        return fp8, fp8
    if not _is_newer_release():
        rule = _unrounded if clamped else functools.partial(_to_mxfp4, scale_of=_nearest_scale)
        return rule, rule
    to_mx, kernel = _to_mxfp4, tuned_kernels.get(1 << (tokens - 1).bit_length())
    if interleaved:
        to_mx = _to_mxfp8
        if tokens < int(os.environ.get("AITER_BF16_FP8_MOE_BOUND", "256")):
            return _unrounded, _unrounded
    if kernel == "split-K":
        return _unrounded, _unrounded
    return (
        functools.partial(to_mx, scale_of=_scale_rounded_up),
        functools.partial(
            to_mx, scale_of=_nearest_scale if kernel == "fused" else _scale_rounded_up
        ),
    )


def _unrounded(x):
    return x


def _peaks(groups):
    return groups.abs().amax(-1, keepdim=True).clamp(min=1e-10)


def _to_fp8(x, dtype, group):
    """The peak becomes the hardware's highest value: 240 on gfx942, and 448 on gfx950."""
    groups, highest = x.unflatten(1, (-1, group or x.shape[1])), torch.finfo(dtype).max
    scales = _peaks(groups) / highest
    return ((groups / scales).clamp(-highest, highest).to(dtype).float() * scales).flatten(1)


def _scale_rounded_up(peaks, highest):
    return (peaks / highest).log2().ceil().exp2()


def _nearest_scale(peaks, highest):
    """The peak goes up to the next power of two from one and a half times the last."""
    nearest = ((peaks.view(torch.int32) + 0x400000) & 0x7F800000).view(torch.float32)
    return nearest / 2 ** (int(highest).bit_length() - 1)


def _to_mxfp8(x, scale_of):
    groups = x.unflatten(1, (-1, 32))
    scales = scale_of(_peaks(groups), 448)
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1)


def _to_mxfp4(x, scale_of):
    groups = x.unflatten(1, (-1, 32))
    scales = scale_of(_peaks(groups), 6)
    sizes, halfway = (groups / scales).abs(), (_FP4[1:] + _FP4[:-1]) / 2
    down, up = torch.bucketize(sizes, halfway), torch.bucketize(sizes, halfway, right=True)
    codes = torch.where(down % 2 == 0, down, up)  # a tie goes to the even code
    return (_FP4[codes].copysign(groups) * scales).flatten(1)


STAND_INS = {
    moe_calls.SOFTMAX_ROUTING: _softmax_routing,
    moe_calls.SIGMOID_ROUTING: _sigmoid_routing,
    moe_calls.FUSED_EXPERTS: _fused_experts,
    moe_calls.NARROW_TILES: lambda inter_dim: 128 if inter_dim % 256 else 256,
}
