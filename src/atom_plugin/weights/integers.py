"""Quantises a 16-bit matrix to INT8 or INT4 as it loads."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from atom_plugin.quantised import SMALLEST_SCALE, Element, InputQuant, Quantised, in_groups

_INT8_GROUP = 128  # its scales add 3% to the bytes that a step reads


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
}
