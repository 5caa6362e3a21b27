"""Experts in each format that checkpoints come in: random, or on the meta device."""

import dataclasses

import torch

from atom_plugin.kernels.aiter.expert_layout import SWIGLU
from atom_plugin.kernels.gpu import INTERPRETER
from atom_plugin.kernels.interface import SILU, ExpertWeights, Projection
from atom_plugin.kernels.verify import cases
from atom_plugin.kernels.verify.measure import REFERENCE
from atom_plugin.quantised import Element, InputQuant, Quantised

MI300, MI350 = (dataclasses.replace(INTERPRETER, arch=arch) for arch in ("gfx942", "gfx950"))
BF16 = torch.bfloat16
CODINGS = cases.CODINGS | {
    "bf16": None,
    "GPT-OSS": cases.CODINGS["MXFP4 weights"],
    "GPT-OSS, FP8 inputs": cases.Coding(Element.FP4, 32, InputQuant(Element.FP8), static=True),
}


def random_experts(name, hidden=256, inner=256, count=12, slots=9, max_tokens=3):
    make, coding, clamped = cases.Inputs(REFERENCE, BF16), CODINGS[name], "GPT-OSS" in name
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    parts = [make.projection(*shape, clamped, count, coding=coding) for shape in shapes]
    for part in parts:
        if coding and coding.group == 128:  # blocks of 128 x 128
            scales = part.weight.scales
            scales.copy_(scales[:, ::128].repeat_interleave(128, dim=1)[:, : scales.shape[1]])
        if clamped:
            part.bias.mul_(0.1)
    return ExpertWeights(*parts, SWIGLU if clamped else SILU, slots, max_tokens)


def meta_experts(name, hidden, inner, count, slots):
    coding, clamped = CODINGS[name], "GPT-OSS" in name

    def empty(dtype, *shape):
        return torch.empty(count, *shape, dtype=dtype, device="meta")

    def part(outputs, inputs):
        if coding is None:
            return Projection(empty(BF16, outputs, inputs))
        scale_dtype = torch.uint8 if coding.element is Element.FP4 else torch.float32
        weight = Quantised(
            coding.element,
            empty(torch.uint8, outputs, inputs // coding.element.per_byte),
            empty(scale_dtype, outputs, -(-inputs // (coding.group or inputs))),
            coding.group,
            BF16,
            coding.input_quant,
            empty(torch.float32, outputs, 1) if coding.static else None,
        )
        return Projection(weight, empty(BF16, outputs) if clamped else None)

    parts = part(inner, hidden), part(inner, hidden), part(hidden, inner)
    return ExpertWeights(*parts, SWIGLU if clamped else SILU, slots, 16384)
