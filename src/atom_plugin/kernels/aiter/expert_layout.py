"""A layer's experts as AITER's `fused_moe` takes them: padded, joined and shuffled."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from atom_plugin.kernels.aiter.calls import moe as moe_calls
from atom_plugin.kernels.aiter.quantised import BLOCK, in_hardware_format
from atom_plugin.kernels.aiter.shuffle import E8M0_ONE, shuffled_scales, shuffled_weight
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import SILU, ExpertWeights, Gating, Projection, Unsupported
from atom_plugin.quantised import Element, InputQuant, Quantised, Weight, alike

SWIGLU = Gating(slope=1.702, limit=7.0, offset=1.0)  # GPT-OSS's, which its kernels have built in
_MX_GROUP = 32


class Sizes(NamedTuple):
    hidden: int
    inner: int


class _Matrices(NamedTuple):
    """One matrix of every expert."""

    values: Tensor
    scales: Tensor | None = None


def require_kernels(weights: ExpertWeights, gpu: Gpu) -> None:
    parts = weights.gate, weights.up, weights.down
    weight = weights.down.weight
    if isinstance(weight, Quantised) and weight.element is Element.INT4:
        raise Unsupported("its INT4 experts are not used")
    if not alike(*(part.weight for part in parts)):
        raise Unsupported("both halves of its experts are in one format")
    if _is_fp4(weight) and gpu.arch != "gfx950":
        raise Unsupported(f"{gpu.arch} has no MXFP4 in hardware")
    if weights.gating == SWIGLU:
        if not _is_fp4(weight) or weight.dtype != torch.bfloat16:
            raise Unsupported("its clamped experts take MXFP4 weights and bfloat16")
    elif weights.gating != SILU:
        raise Unsupported("its experts' gate is SiLU, or clamped as GPT-OSS's is")
    elif any(part.bias is not None for part in parts):
        raise Unsupported("only its clamped experts have biases")
    elif isinstance(weight, Quantised):
        if weight.element is Element.INT8:
            raise Unsupported("its experts round to INT8 otherwise than the format does")
        if not weight.input_quant or weight.input_quant.element is not weight.element:
            raise Unsupported("its SiLU experts take inputs that are quantised as the weights are")


def padded_sizes(weights: ExpertWeights) -> Sizes:
    """Its kernels have no tail handling."""
    weight = weights.down.weight
    _, hidden, inner = weight.shape
    narrow_tiles = moe_calls.is_present(moe_calls.NARROW_TILES)
    if _is_fp4(weight):
        inner_tile = 128 if narrow_tiles and weights.gating == SILU else 256
    elif narrow_tiles and inner == 192 and not (isinstance(weight, Quantised) and weight.group):
        inner_tile = 192
    else:
        inner_tile = 128
    hidden_tile = 256 if isinstance(weight, Quantised) else 128
    return Sizes(hidden + -hidden % hidden_tile, inner + -inner % inner_tile)


def weight_arguments(weights: ExpertWeights, sizes: Sizes, gpu: Gpu) -> dict[str, Any]:
    """By `fused_moe`'s keywords. The padding is zeros, which add nothing to a result."""
    gate_up = _joined(
        _padded(weights.gate.weight, sizes.inner, sizes.hidden, gpu),
        _padded(weights.up.weight, sizes.inner, sizes.hidden, gpu),
    )
    down = _padded(weights.down.weight, sizes.hidden, sizes.inner, gpu)
    if weights.gating == SWIGLU:
        gate_up, down = _interleaved(gate_up, is_gate_up=True), _interleaved(down, is_gate_up=False)
    else:
        gate_up, down = _shuffled(gate_up), _shuffled(down)
    arguments = {"w1": gate_up.values, "w2": down.values}
    if gate_up.scales is not None and down.scales is not None:
        arguments |= {"w1_scale": gate_up.scales, "w2_scale": down.scales}
    if weights.gating == SWIGLU:
        halves = [_bias(part, sizes.inner, gpu) for part in (weights.gate, weights.up)]
        arguments["bias1"] = torch.cat(halves, dim=1)
        arguments["bias2"] = _bias(weights.down, sizes.hidden, gpu)
    return arguments


def _is_fp4(weight: Weight) -> bool:
    return isinstance(weight, Quantised) and weight.element is Element.FP4


def _padded(weight: Weight, outputs: int, inputs: int, gpu: Gpu) -> _Matrices:
    if isinstance(weight, Tensor):
        return _Matrices(_grown(weight.to(gpu.device), outputs, inputs))
    own_rounding = InputQuant(weight.element, weight.group)
    codes, scales = in_hardware_format(replace(weight, input_quant=own_rounding), gpu)
    grown = _grown(codes.view(torch.uint8), outputs, inputs // weight.element.per_byte)
    if weight.element is Element.FP4:
        return _Matrices(grown, _grown(scales, outputs, inputs // _MX_GROUP, E8M0_ONE))
    if weight.group is None:
        return _Matrices(grown.view(codes.dtype), _grown(scales, outputs, 1, fill=1))
    blocks = _grown(_block_scales(scales), outputs // BLOCK, inputs // BLOCK, fill=1)
    return _Matrices(grown.view(codes.dtype), blocks)


def _grown(matrices: Tensor, rows: int, columns: int, fill: int = 0) -> Tensor:
    padding = 0, columns - matrices.shape[-1], 0, rows - matrices.shape[-2]
    return F.pad(matrices, padding, value=fill) if any(padding) else matrices


def _block_scales(scales: Tensor) -> Tensor:
    blocks = scales[:, ::BLOCK].clone()
    of_each_output = blocks.repeat_interleave(BLOCK, dim=1)[:, : scales.shape[1]]
    if not scales.is_meta and not torch.equal(scales, of_each_output):
        raise Unsupported(f"its experts' scales are for blocks of {BLOCK} outputs")
    return blocks


def _joined(gate: _Matrices, up: _Matrices) -> _Matrices:
    values = torch.cat([gate.values, up.values], dim=1)
    if gate.scales is None or up.scales is None:
        return _Matrices(values)
    return _Matrices(values, torch.cat([gate.scales, up.scales], dim=1))


def _shuffled(matrices: _Matrices) -> _Matrices:
    values, scales = matrices
    if scales is not None and scales.dtype == torch.uint8:
        values, scales = values.view(torch.float4_e2m1fn_x2), shuffled_scales(scales.flatten(0, 1))
    return _Matrices(shuffled_weight(values), scales)


def _interleaved(matrices: _Matrices, is_gate_up: bool) -> _Matrices:
    """The clamped kernels' own layout, in which 16 outputs of gate and of up alternate."""
    assert matrices.scales is not None
    shuffle_weight = moe_calls.INTERLEAVED_WEIGHT.find()
    shuffle_scales = moe_calls.INTERLEAVED_SCALES.find()
    values, scales = matrices.values.view(torch.float4_e2m1fn_x2), matrices.scales.flatten(0, 1)
    if not values.is_meta:
        values = shuffle_weight(src=values, NLane=16, gate_up=is_gate_up)
        scales = shuffle_scales(src=scales, experts_cnt=len(values), gate_up=is_gate_up)
    values.is_shuffled = True  # type: ignore[attr-defined]
    return _Matrices(values, scales.view(torch.float8_e8m0fnu))


def _bias(part: Projection, outputs: int, gpu: Gpu) -> Tensor:
    """Zeros where there is none, so that every rank runs the same kernels."""
    bias = torch.zeros(len(part.weight), outputs, dtype=torch.float32, device=gpu.device)
    if part.bias is not None:
        bias[:, : part.bias.shape[1]] = part.bias
    return bias
