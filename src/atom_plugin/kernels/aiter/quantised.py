"""Quantised products in the hardware's own formats, which need weights and inputs in the same."""

import torch
from torch import Tensor

from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import Unsupported
from atom_plugin.quantised import Element, Quantised

BLOCK = 128


def in_hardware_format(weight: Quantised, gpu: Gpu) -> tuple[Tensor, Tensor]:
    """Its codes and scales, on the GPU."""
    if weight.element is Element.INT4:
        raise Unsupported("its INT4 products are not used")
    input_quant = weight.input_quant
    if not input_quant or (input_quant.element, input_quant.group) != (
        weight.element,
        weight.group,
    ):
        raise Unsupported("its products take inputs that are quantised as the weights are")
    if weight.group not in ((32,) if weight.element is Element.FP4 else (None, BLOCK)):
        raise Unsupported(f"it has no products in groups of {weight.group}")
    if weight.element is Element.FP4 and gpu.arch != "gfx950":
        raise Unsupported(f"{gpu.arch} has no MXFP4 in hardware")
    codes, scales = (each.to(gpu.device).contiguous() for each in (weight.codes, weight.scales))
    if weight.element is not Element.FP8:
        return codes.view(torch.int8 if weight.element is Element.INT8 else torch.uint8), scales
    if gpu.arch != "gfx942":
        return codes.view(torch.float8_e4m3fn), scales
    # In its e4m3fnuz the same bits mean half as much, -0 is NaN, and NaN is a number.
    broken = (codes & 0x7F) == 0x7F
    codes = codes.masked_fill(codes == 0x80, 0).masked_fill_(broken, 0x80)
    return codes.view(torch.float8_e4m3fnuz), scales * 2
