"""Small problems that any back end can be given, to compare it with `reference`.

Each function builds its inputs from a fixed seed, runs one op, and returns all that the op wrote.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from atom_plugin.contract import LowRank
from atom_plugin.kernels.interface import (
    SILU,
    Backend,
    ExpertChoice,
    ExpertWeights,
    Gating,
    LoraSpec,
    Projection,
    Router,
    Routing,
)
from atom_plugin.quantised import Element, InputOrder, InputQuant, Quantised, Weight

# Of `error`. In 16 bits this allows for the rounding of the result and of one intermediate.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}
_PADDING_COLUMNS = 32


def error(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """The largest difference, relative to the largest wanted value of its row. NaN is infinite."""
    worst = 0.0
    for a, b in zip(found, wanted, strict=True):
        if b.numel():
            a, b = a.cpu().float(), b.cpu().float()
            scale = b.abs().amax(-1, keepdim=True).clamp(min=1e-2)
            worst = max(worst, float(((a - b).abs() / scale).nan_to_num(torch.inf).max()))
    return worst


@dataclass(frozen=True)
class Coding:
    """How a problem's weights are quantised."""

    element: Element
    group: int | None = None
    input_quant: InputQuant | None = None
    static: bool = False
    # Only INT4 has these.
    scale_dtype: torch.dtype = torch.float32
    zero_points: bool = False
    reordered: bool = False

    @property
    def has_integer_weights(self) -> bool:
        """A CPU then holds unrounded inputs in 16 bits, even from fp32."""
        return self.element in (Element.INT8, Element.INT4)

    def stored_columns(self, inputs: int) -> int:
        """An order may name an input twice, so as to fill a group."""
        return inputs + _PADDING_COLUMNS if self.reordered else inputs


CODINGS = {
    "FP8 static": Coding(Element.FP8, None, InputQuant(Element.FP8), static=True),
    "FP8 per token": Coding(Element.FP8, None, InputQuant(Element.FP8)),
    "FP8 blocks": Coding(Element.FP8, 128, InputQuant(Element.FP8, 128)),
    "FP8 powers of two": Coding(Element.FP8, 128, InputQuant(Element.FP8, 128, power_of_two=True)),
    "INT8 per token": Coding(Element.INT8, None, InputQuant(Element.INT8)),
    "INT8 weights": Coding(Element.INT8, 128),
    "W8A8": Coding(Element.INT8, 128, InputQuant(Element.INT8, 128)),
    "INT4 weights": Coding(Element.INT4, 32, scale_dtype=torch.float16),
    "INT4 zero points": Coding(Element.INT4, 128, scale_dtype=torch.bfloat16, zero_points=True),
    "INT4 per channel": Coding(Element.INT4, None, zero_points=True),
    "INT4 reordered": Coding(
        Element.INT4, 64, scale_dtype=torch.float16, zero_points=True, reordered=True
    ),
    "W4A8": Coding(
        Element.INT4, 64, InputQuant(Element.INT8, 64), scale_dtype=torch.float16, zero_points=True
    ),
    "MXFP4": Coding(Element.FP4, 32, InputQuant(Element.FP4, 32)),
    "MXFP4 weights": Coding(Element.FP4, 32),
}


class Inputs:
    def __init__(self, backend: Backend, dtype: torch.dtype) -> None:
        self._device, self._dtype = backend.device, dtype
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32) * scale
        return values.to(self._device, self._dtype)

    def projection(
        self, outputs: int, inputs: int, bias: bool, *count: int, coding: Coding | None = None
    ) -> Projection:
        weight: Weight = self.normal(*count, outputs, inputs, scale=inputs**-0.5)
        if coding:
            weight = self._quantised(coding, *count, outputs, inputs).to(self._device)
        return Projection(weight, self.normal(*count, outputs) if bias else None)

    def _quantised(self, coding: Coding, *shape: int) -> Quantised:
        (*outer, inputs), element = shape, coding.element
        columns = coding.stored_columns(inputs)

        def below(limit: int, width: int) -> Tensor:
            return torch.randint(
                limit, [*outer, width], generator=self.generator, dtype=torch.uint8
            )

        groups = -(-columns // (coding.group or columns))
        codes = below(256, columns // element.per_byte)
        if element is Element.FP8:
            codes[codes & 0x7F == 0x7F] = 0x80  # no NaN
        scales = (1 + below(99, groups) / 50) / element.highest / inputs**0.5
        scales = scales.to(coding.scale_dtype)
        if element is Element.FP4:
            scales = 121 + below(3, groups)
        static = None
        if coding.static:  # small enough to clip some inputs
            static = ((1 + below(99, 1)[..., :1, :] / 50) / 200).expand(*outer, 1)
        order = None
        if coding.reordered:
            shuffled = torch.rand(*outer[:-1], columns, generator=self.generator).argsort()
            order = InputOrder((shuffled % inputs).int(), inputs)
        return Quantised(
            element,
            codes,
            scales,
            coding.group,
            self._dtype,
            coding.input_quant,
            static,
            zero_points=below(17, groups) if coding.zero_points else None,
            input_order=order,
        )


def norm(
    backend: Backend,
    dtype: torch.dtype,
    tokens: int,
    width: int,
    residual: bool,
    bias: bool = False,
    weight_offset: float = 0.0,
) -> list[Tensor]:
    make = Inputs(backend, dtype)
    op = backend.norm(make.normal(width), 1e-5, make.normal(width) if bias else None, weight_offset)
    out, x, added = (make.normal(tokens, width) for _ in range(3))
    op(out, x, added if residual else None)
    return [out, x, added]


def input_rounding(
    backend: Backend, dtype: torch.dtype, width: int, coding: Coding
) -> list[Tensor]:
    """From and to the first part of each row."""
    make = Inputs(backend, dtype)
    like = make.projection(8, width, False, coding=coding).weight
    assert isinstance(like, Quantised)
    out, x = make.normal(5, width + 8), make.normal(5, width + 16)
    backend.input_rounding(like)(out[:, :width], x[:, :width])
    return [out]


def head_linear(
    backend: Backend, dtype: torch.dtype, tokens: int, heads: int, inputs: int, outputs: int
) -> list[Tensor]:
    """From and to the first part of each head."""
    make = Inputs(backend, dtype)
    op = backend.head_linear(make.normal(heads, outputs, inputs, scale=inputs**-0.5))
    out, x = make.normal(tokens, heads, outputs + 8), make.normal(tokens, heads, inputs + 16)
    op(out[..., :outputs], x[..., :inputs])
    return [out]


def lora(backend: Backend, spec: LoraSpec, tokens: int) -> list[Tensor]:
    """Every slot is full, and the tokens take the slots, and none, in turn."""
    make, op = Inputs(backend, spec.dtype), backend.lora(spec)
    for slot in range(spec.slots):
        a, b = make.normal(spec.rank, spec.inputs), make.normal(spec.outputs, spec.rank)
        op.load(slot, LowRank(a, b, (spec.rank * spec.inputs) ** -0.5))
    token_slots = torch.arange(1, tokens + 1, dtype=torch.int32) % (spec.slots + 1) - 1
    out = make.normal(tokens, spec.outputs)
    op(out, make.normal(tokens, spec.inputs), token_slots.to(backend.device))
    return [out]


def head_norm(backend: Backend, dtype: torch.dtype, tokens: int, width: int) -> list[Tensor]:
    """Three heads in the middle of each row, in place."""
    make = Inputs(backend, dtype)
    op, rows = backend.norm(make.normal(width), 1e-5), make.normal(tokens, 5 * width)
    op(rows[:, width:-width], rows[:, width:-width])
    return [rows]


def linear(
    backend: Backend,
    dtype: torch.dtype,
    tokens: int,
    inputs: int,
    outputs: int,
    bias: bool = False,
    gated: bool = False,
    scale: float = 1.0,
    coding: Coding | None = None,
    gating: Gating = SILU,
) -> list[Tensor]:
    make = Inputs(backend, dtype)
    parts = [make.projection(outputs, inputs, bias, coding=coding) for _ in range(1 + gated)]
    parts = _calibrated_alike(parts)
    if gated:
        op = backend.gated_linear(parts[0], parts[1], gating)
    else:
        op = backend.linear(replace(parts[0], scale=scale))
    out = make.normal(tokens, outputs)
    op(out, make.normal(tokens, inputs))
    return [out]


def _calibrated_alike(parts: list[Projection]) -> list[Projection]:
    """A gate and its partner have one input, and so one static scale and one order."""
    first, last = parts[0].weight, parts[-1].weight
    if isinstance(first, Quantised) and isinstance(last, Quantised):
        last = replace(last, input_scales=first.input_scales, input_order=first.input_order)
        parts[-1] = replace(parts[-1], weight=last)
    return parts


def router(
    backend: Backend,
    dtype: torch.dtype,
    tokens: int,
    hidden: int,
    count: int,
    routing: Routing,
    bias: bool = False,
) -> list[Tensor]:
    make = Inputs(backend, dtype)
    if routing.correction_bias is not None:
        routing = replace(routing, correction_bias=routing.correction_bias.to(backend.device))
    op = backend.router(make.projection(count, hidden, bias), routing)
    return [routed(op, make.normal(tokens, hidden), count, routing)]


def routed(op: Router, x: Tensor, count: int, routing: Routing) -> Tensor:
    """Each token's weight for every expert, which is the same whatever the order of its slots."""
    scores = x.new_zeros((len(x), count), dtype=torch.float32)
    weights = scores.new_zeros((len(x), routing.slots))
    choice = ExpertChoice(scores, weights.int(), weights)
    op(choice, x)
    dense = scores.new_zeros((len(x), count + routing.shared))
    return dense.scatter_add(1, choice.ids.long(), weights)


def experts(
    backend: Backend,
    dtype: torch.dtype,
    tokens: int,
    hidden: int,
    inner: int,
    count: int,
    slots: int,
    gating: Gating = SILU,
    coding: Coding | None = None,
    elsewhere: int = 0,
) -> list[Tensor]:
    """They have biases if their gate is not the plain one. Low ids are chosen more often.

    Of the experts that are held `elsewhere`, half come before these.
    """
    make, bias = Inputs(backend, dtype), gating != SILU
    gate, up = _calibrated_alike(
        [make.projection(inner, hidden, bias, count, coding=coding) for _ in range(2)]
    )
    down = make.projection(hidden, inner, bias, count, coding=coding)
    weights = ExpertWeights(
        gate, up, down, gating, slots, first=elsewhere // 2, elsewhere=elsewhere
    )
    op = backend.experts(weights)
    scores = torch.randn(tokens, weights.total, generator=make.generator, dtype=torch.float32)
    best, ids = (scores - torch.linspace(0, 4, weights.total)).topk(slots)
    choice = ExpertChoice(
        *(each.to(backend.device) for each in (scores, ids.int(), best.softmax(-1)))
    )
    out = make.normal(tokens, hidden)
    op(out, make.normal(tokens, hidden), choice)
    return [out]


def vocabulary(
    backend: Backend,
    dtype: torch.dtype,
    tokens: int,
    size: int,
    hidden: int,
    coding: Coding | None = None,
    soft_cap: float | None = None,
) -> list[Tensor]:
    make = Inputs(backend, dtype)
    table = make.projection(size, hidden, False, coding=coding).weight
    op = backend.vocabulary(table, logit_scale=0.3, soft_cap=soft_cap)
    ids = torch.randint(size, [tokens], generator=make.generator)
    ids[:1] = size - 1
    embedded, logits = make.normal(tokens, hidden), make.normal(tokens, size).float()
    op.embed(embedded, ids.to(backend.device))
    op.logits(logits, make.normal(tokens, hidden))
    return [embedded, logits]
