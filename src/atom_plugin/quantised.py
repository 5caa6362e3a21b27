"""The one description of a quantised matrix, whatever format it came from, and what it means."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

SMALLEST_SCALE = 2.0**-126  # that of a group of zeros


class Element(Enum):
    """The lowest and highest value, the lowest power of two that sets the step, and their ratio."""

    FP8 = (-448.0, 448.0, 2.0**-6, 2.0**-3)  # OCP's e4m3fn, on every machine
    FP4 = (-6.0, 6.0, 1.0, 0.5)  # e2m1
    INT8 = (-128.0, 127.0, 128.0, 2.0**-7)
    INT4 = (-8.0, 7.0, 8.0, 2.0**-3)

    def __init__(self, lowest: float, highest: float, normal: float, spacing: float) -> None:
        self.lowest, self.highest, self.normal, self.spacing = lowest, highest, normal, spacing

    @property
    def per_byte(self) -> int:
        return 2 if self in (Element.FP4, Element.INT4) else 1

    def nearest(self, x: Tensor) -> Tensor:
        """Saturating, with ties to even."""
        x = x.clamp(self.lowest, self.highest)
        step = _exponent_of(x).clamp(min=self.normal) * self.spacing
        return (x / step).round() * step


@dataclass(frozen=True)
class InputQuant:
    """How a matrix's input is quantised. No scale depends on another token."""

    element: Element
    group: int | None = None  # features that share a scale. None is the whole token.
    power_of_two: bool = False  # a scale is rounded up to one. FP4's always are one.

    def apply(self, x: Tensor, static_scale: Tensor | None = None) -> Tensor:
        """The fp32 values that [tokens, features] are rounded to."""
        width = x.shape[1]
        groups = in_groups(x.float(), self.group or width)
        scales = static_scale
        if scales is None:
            scales = self.scales_for(groups.abs().amax(-1, keepdim=True))
        return (self.element.nearest(groups / scales) * scales).flatten(1)[:, :width]

    def scales_for(self, peaks: Tensor) -> Tensor:
        """Of groups whose largest magnitudes are these, in fp32."""
        if self.element is Element.FP4:  # Quark's rule: the peak is first rounded to FP4's digits
            scales = _exponent_of(peaks, carry=1 << 21) / 4
        else:
            scales = peaks / ((self.element.highest - self.element.lowest) / 2)
        if self.power_of_two:
            scales = _exponent_of(scales, carry=(1 << 23) - 1)
        return scales.clamp(min=SMALLEST_SCALE)


@dataclass(frozen=True)
class InputOrder:
    """For a matrix whose groups are not runs of inputs. Its columns are stored group by group."""

    # int32 [..., stored columns]: the input that each multiplies. Zeros may pad a group.
    indices: Tensor
    inputs: int


@dataclass(frozen=True)
class Quantised:
    """Stands for a tensor of [..., outputs, inputs].

    Every output has its own scales, even if the checkpoint shares them. So outputs can be cut,
    reordered and joined freely.
    """

    element: Element
    codes: Tensor  # uint8. In 4 bits a byte's low half comes first. INT4's are unsigned.
    # [..., outputs, groups]: fp32. For FP4, a uint8 s that means 2^(s - 127). For INT4, the
    # checkpoint's own float dtype, since fp32 would add a tenth to the weights.
    scales: Tensor
    group: int | None  # inputs that share a scale. None is all of them.
    dtype: torch.dtype  # of what it is multiplied with
    input_quant: InputQuant | None = None
    input_scales: Tensor | None = None  # [..., outputs, 1], if the rounding's scale is static
    zero_points: Tensor | None = None  # uint8, as `scales`: the INT4 code that means 0. None is 8.
    input_order: "InputOrder | None" = None

    @property
    def shape(self) -> torch.Size:
        inputs = self.input_order.inputs if self.input_order else self.stored_columns
        return torch.Size([*self.codes.shape[:-1], inputs])

    @property
    def stored_columns(self) -> int:
        return self.codes.shape[-1] * self.element.per_byte

    @property
    def groups(self) -> list[int]:
        """Its inputs may be cut only at multiples of these."""
        sizes = self.group, self.input_quant.group if self.input_quant else None
        return [size for size in sizes if size]

    @property
    def input_scale(self) -> Tensor | None:
        """One for each matrix. Parts that were joined saw the same input when they were set."""
        return None if self.input_scales is None else self.input_scales.amax((-2, -1))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> "Quantised":
        """Indexes any dimension but the inputs."""
        picked, order = self.changed(lambda part: part[index]), self.input_order
        if order is None or order.indices.dim() == 1:
            return picked
        for_each_output = order.indices[..., None, :].expand(*self.codes.shape[:-1], -1)
        indices = for_each_output[index][..., 0, :]
        return replace(picked, input_order=InputOrder(indices, order.inputs))

    def columns(self, part: slice) -> "Quantised":
        """Some of its inputs, which start at a group's start or lie within one group."""
        start, stop, _ = part.indices(self.shape[-1])
        if self.input_order:
            if (start, stop) == (0, self.shape[-1]):
                return self
            raise ValueError("a matrix with an input order is cut as it is read, not afterwards")
        per_byte, scales = self.element.per_byte, self.scales
        if self.group:
            scales = scales[..., start // self.group : -(-stop // self.group)]
        codes = self.codes[..., start // per_byte : stop // per_byte]
        zero_points = self.zero_points
        if self.group and zero_points is not None:
            zero_points = zero_points[..., start // self.group : -(-stop // self.group)]
        return replace(self, codes=codes, scales=scales, zero_points=zero_points)

    def to(self, device: torch.device) -> "Quantised":
        moved, order = self.changed(lambda part: part.to(device).contiguous()), self.input_order
        if order is None:
            return moved
        indices = order.indices.to(device).contiguous()
        return replace(moved, input_order=InputOrder(indices, order.inputs))

    def changed(self, change: Callable[..., Tensor], *others: "Quantised") -> "Quantised":
        """Changes each tensor that has a row for each output. The input order stays."""
        fields = "codes", "scales", "input_scales", "zero_points"
        names = [name for name in fields if getattr(self, name) is not None]
        parts = {name: change(*(getattr(each, name) for each in (self, *others))) for name in names}
        return replace(self, **parts)  # type: ignore[arg-type]

    def dense(self) -> Tensor:
        """Its values, in fp32."""
        scales = self.scales
        if self.element is Element.INT4:
            zero = 8 if self.zero_points is None else self._for_each_column(self.zero_points)
            values = nibbles_of(self.codes).float() - zero
        elif self.element is Element.FP4:
            nibbles = nibbles_of(self.codes)
            # Moved into FP8's fields, the bits mean a 64th of their value.
            values = ((nibbles & 7) << 2 | (nibbles & 8) << 4).view(
                torch.float8_e4m3fn
            ).float() * 64
            scales = scales.view(torch.float8_e8m0fnu).float()
        else:
            stored = torch.int8 if self.element is Element.INT8 else torch.float8_e4m3fn
            values = self.codes.view(stored).float()
        values = values * self._for_each_column(scales)
        if not self.input_order:
            return values
        indices = self.input_order.indices.long()[..., None, :].expand_as(values)
        return values.new_zeros(self.shape).scatter_add_(-1, indices, values)

    def _for_each_column(self, of_groups: Tensor) -> Tensor:
        if not self.group:
            return of_groups
        return of_groups.repeat_interleave(self.group, dim=-1)[..., : self.stored_columns]


Weight = Tensor | Quantised


def nibbles_of(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)


def identity_like(like: Quantised) -> Quantised:
    """A matrix that does nothing to its input but round it as `like` does."""
    size, device = like.shape[-1], like.codes.device
    codes = torch.eye(size, device=device).to(torch.float8_e4m3fn).view(torch.uint8)
    ones = torch.ones(size, 1, dtype=torch.float32, device=device)
    static = None if like.input_scale is None else ones * like.input_scale
    return Quantised(Element.FP8, codes, ones, None, like.dtype, like.input_quant, static)


def alike(*weights: Weight) -> bool:
    """Whether one kernel can take them together, as the outputs of one matrix."""
    first, *others = (w.input_order if isinstance(w, Quantised) else None for w in weights)
    return in_one_format(*weights) and all(_same_order(first, other) for other in others)


def in_one_format(*weights: Weight) -> bool:
    """Enough for experts, which each have their own input order."""

    def kind(w: Weight) -> object:
        if isinstance(w, Tensor):
            return w.dtype
        return w.element, w.group, w.input_quant, w.input_scales is None, w.zero_points is None

    return len(set(map(kind, weights))) == 1


def combine(weights: Sequence[Weight], how: Callable[..., Tensor]) -> Any:
    """Joins the outputs of weights that are `alike`, or experts that are `in_one_format`."""
    if not in_one_format(*weights):
        raise ValueError("weights in different formats cannot be joined")
    first = weights[0]
    if isinstance(first, Tensor):
        return how(weights)
    matrices = cast(Sequence[Quantised], weights)
    joined = first.changed(lambda *parts: how(parts), *matrices[1:])
    if joined.shape[:-2] == first.shape[:-2]:
        if not alike(*weights):
            raise ValueError("weights with different input orders cannot be joined")
        return joined
    if not any(each.input_order for each in matrices):
        return joined
    indices = how([_input_indices(each) for each in matrices])
    return replace(joined, input_order=InputOrder(indices, first.shape[-1]))


def side_by_side(weights: Sequence[Weight]) -> Weight:
    """Joins `columns` of one matrix. Only the last may end within a group."""
    if any(isinstance(each, Quantised) and each.input_order for each in weights):
        raise ValueError("matrices with input orders cannot be put side by side")
    joined = combine(weights, functools.partial(torch.cat, dim=-1))
    first = weights[0]
    if isinstance(first, Tensor):
        return joined
    grouped = joined if first.group else first
    return replace(
        first, codes=joined.codes, scales=grouped.scales, zero_points=grouped.zero_points
    )


def in_groups(x: Tensor, group: int) -> Tensor:
    return F.pad(x, (0, -x.shape[1] % group)).unflatten(1, (-(-x.shape[1] // group), group))


def _same_order(one: InputOrder | None, other: InputOrder | None) -> bool:
    if one is None or other is None:
        return one is other
    if one.indices.is_meta:
        return one.indices.shape == other.indices.shape
    return torch.equal(one.indices, other.indices)


def _input_indices(weight: Quantised) -> Tensor:
    if weight.input_order:
        return weight.input_order.indices
    in_order = torch.arange(weight.shape[-1], dtype=torch.int32, device=weight.codes.device)
    return in_order.expand(*weight.shape[:-2], -1)


def _exponent_of(x: Tensor, carry: int = 0) -> Tensor:
    """The power of two at or below |x|, once `carry` has been added to its fp32 bits."""
    return ((x.abs().view(torch.int32) + carry) & 0x7F800000).view(torch.float32)
