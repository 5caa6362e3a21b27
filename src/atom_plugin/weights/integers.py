"""Quantises a 16-bit matrix to INT8 or INT4 as it loads."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from atom_plugin.quantised import SMALLEST_SCALE, Element, InputQuant, Quantised, in_groups

_INT8_GROUP = 128  # its scales add 3% to the bytes that a step reads
_INT4_GROUP = 32  # 4.75 bits a weight in all. With 64, models lose more than in llama.cpp's Q4_0.
_PIECE = 2**17  # weights, so that their fp32 copies stay in a CPU's cache


def to_int8(weight: Tensor) -> Quantised:
    codes = weight.new_empty(weight.shape, dtype=torch.int8)
    scales = weight.new_empty(
        (*weight.shape[:-1], -(-weight.shape[-1] // _INT8_GROUP)), dtype=torch.float
    )
    # In pieces, so that the fp32 copy stays small.
    pieces = (each.flatten(0, -2).split(1024) for each in (weight, codes, scales))
    for rows, their_codes, their_scales in () if weight.is_meta else zip(*pieces, strict=True):
        groups = in_groups(rows.float(), _INT8_GROUP)
        their_scales.copy_((groups.abs().amax(-1) / 127).clamp(min=SMALLEST_SCALE))
        their_codes.copy_((groups / their_scales[..., None]).round().flatten(1)[:, : rows.shape[1]])
    return Quantised(Element.INT8, codes.view(torch.uint8), scales, _INT8_GROUP, weight.dtype)


def to_int4(weight: Tensor) -> Quantised:
    *outer, inputs = weight.shape
    if inputs % 2:  # Two codes share a byte.
        return to_int8(weight)
    codes = weight.new_empty((*outer, inputs // 2), dtype=torch.uint8)
    scales = weight.new_empty((*outer, -(-inputs // _INT4_GROUP)), dtype=torch.bfloat16)
    zero_points = torch.empty_like(scales, dtype=torch.uint8)
    rows = max(_PIECE // inputs, 1) if weight.is_cpu else 4096
    pieces = (each.flatten(0, -2).split(rows) for each in (weight, codes, scales, zero_points))
    for values, *targets in () if weight.is_meta else zip(*pieces, strict=True):
        for target, result in zip(targets, _encode_int4(values), strict=True):
            target.copy_(result)
    return Quantised(
        Element.INT4, codes, scales, _INT4_GROUP, weight.dtype, zero_points=zero_points
    )


def _encode_int4(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and zero points. A group's largest weight lies on the first or last code.

    Clipping that weight would lower the squared error, but it costs a model far more than it saves.
    """
    groups = in_groups(values.float(), _INT4_GROUP)
    lowest, highest = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    peak, width = torch.maximum(highest, -lowest), (highest - lowest).clamp(min=SMALLEST_SCALE)
    # The peak's share of the 15 steps is rounded both ways, and the one that loses less is kept.
    share = (peak / width * 15).floor()
    steps_to_peak = torch.stack([share, share + 1]).clamp(7, 15)
    steps = (peak / steps_to_peak).bfloat16().float().clamp(min=SMALLEST_SCALE)
    zero_points = torch.where(highest > -lowest, 15 - steps_to_peak, steps_to_peak)
    scaled = groups / steps
    errors = scaled.round().clamp_(-zero_points, 15 - zero_points).sub_(scaled)
    best = (errors.norm(dim=-1, keepdim=True) * steps).argmin(0, keepdim=True)
    step, zero_point = steps.gather(0, best)[0], zero_points.gather(0, best)[0]
    codes = (groups / step).round_().add_(zero_point).clamp_(0, 15).flatten(1)[:, : values.shape[1]]
    return codes[:, ::2] + 16 * codes[:, 1::2], step[..., 0], zero_point[..., 0]


@dataclass(frozen=True)
class IntegerFormat:
    encode: Callable[[Tensor], Quantised]
    rounds_inputs: bool = False  # to 8 bits, in the weights' groups

    def quantise(self, weight: Tensor) -> Quantised:
        quantised = self.encode(weight)
        if not self.rounds_inputs:
            return quantised
        return replace(quantised, input_quant=InputQuant(Element.INT8, quantised.group))


# By their values of --quantization.
INTEGER_FORMATS = {
    "atom_int8": IntegerFormat(to_int8),
    "atom_w8a8": IntegerFormat(to_int8, rounds_inputs=True),
    "atom_int4": IntegerFormat(to_int4),
    "atom_w4a8": IntegerFormat(to_int4, rounds_inputs=True),
}
