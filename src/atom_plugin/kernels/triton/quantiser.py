"""Quantises a product's input, alone or in the kernel of the norm that makes it."""

from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from atom_plugin.kernels import interface
from atom_plugin.kernels.triton import quantise_kernels
from atom_plugin.quantised import Element, InputQuant

_ELEMENTS = 2048  # what one program takes, where groups are shorter than this
_TILED_ROWS = 256


class ScaleLayout(Enum):
    """The order in memory of scales whose shape is [tokens, groups]."""

    BY_ROW = auto()
    BY_GROUP = auto()
    TILED = auto()  # 32 rows by 8 groups, as MXFP4's matrix instruction reads them


class Codes(NamedTuple):
    codes: Tensor
    scales: Tensor  # fp32, or uint8 exponents for FP4


class _Norm(NamedTuple):
    normed: Tensor | None = None
    residual: Tensor | None = None
    weight: Tensor | None = None
    eps: float = 0.0


class Quantiser:
    """Rows must be whole groups. `dtype` is that of the codes."""

    def __init__(
        self,
        input_quant: InputQuant,
        dtype: torch.dtype,
        layout: ScaleLayout,
        static_scale: Tensor | None,
    ) -> None:
        self._input_quant, self._dtype, self._layout = input_quant, dtype, layout
        self._static_scale = static_scale
        self._from_norm: tuple[Tensor, Codes] | None = None

    def __str__(self) -> str:
        how = self._input_quant
        static = ", static" if self._static_scale is not None else ""
        powers = ", powers of two" if how.power_of_two else ""
        return f"{how.element.name} by {how.group} ({self._layout.name}{static}{powers})"

    def __call__(self, x: Tensor) -> Codes:
        from_norm, self._from_norm = self._from_norm, None
        if from_norm and from_norm[0] is x:
            return from_norm[1]
        return self._launch(x, _Norm())

    def norm(self, weight: Tensor, eps: float) -> interface.Norm:
        """A norm of whole rows. The next call, if it is given that norm's `out`, has no work."""

        def norm(out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
            self._from_norm = out, self._launch(x, _Norm(out, residual, weight, eps))

        return norm

    def _launch(self, x: Tensor, norm: _Norm) -> Codes:
        how, (tokens, width) = self._input_quant, x.shape
        group, is_fp4 = how.group or width, how.element is Element.FP4
        count, columns = width // group, next_power_of_2(group)
        groups = next_power_of_2(count)
        if norm.weight is None:
            groups = min(groups, max(1, _ELEMENTS // columns))
        rows = tokens + -tokens % _TILED_ROWS if self._layout is ScaleLayout.TILED else tokens
        result = Codes(
            x.new_empty((tokens, width // how.element.per_byte), dtype=self._dtype),
            x.new_empty((rows, count), dtype=torch.uint8 if is_fp4 else torch.float32),
        )
        quantise_kernels.quantise[tokens, cdiv(count, groups)](
            result.codes,
            result.scales,
            x,
            self._static_scale,
            tokens,
            x.stride(0),
            **norm._asdict(),
            normed_stride=0 if norm.normed is None else norm.normed.stride(0),
            residual_stride=0 if norm.residual is None else norm.residual.stride(0),
            WIDTH=width,
            GROUP=group,
            GRID=how.element.value,
            IS_FP4=is_fp4,
            POWER_OF_TWO=how.power_of_two,
            GAIN=0.5 if self._dtype == torch.float8_e4m3fnuz else 1.0,  # its values are half OCP's
            LAYOUT=self._layout.name,
            GROUPS=groups,
            COLUMNS=columns,
            num_warps=min(16, max(4, groups * columns // 1024)),
        )
        return result
