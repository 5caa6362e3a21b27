"""A matrix on the GPU, plain or quantised, as our GEMM kernels take it."""

import math
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import Unsupported
from atom_plugin.kernels.triton import code_kernels, dense_kernels
from atom_plugin.kernels.triton.tiles import PROGRAMS_PER_UNIT, SMALLEST_DOT, Tile, tiles_for
from atom_plugin.quantised import Element, InputQuant, Quantised, Weight

_ELEMENTS = 2048  # what one program rounds or reorders, where groups are shorter than this
_MOST_SPLITS = 32
_FEWEST_INPUTS_PER_SPLIT = 256
_SUMMED_COLUMNS = 128


class Matrix:
    def __init__(self, weight: Weight, gpu: Gpu) -> None:
        self.weight = weight.to(gpu.device)
        self.outputs, self.inputs = weight.shape[-2:]
        self._tiles, self._compute_units = tiles_for(gpu.arch), gpu.compute_units
        self.input_quant, self.static_scales, self._orders = None, None, None
        self.arguments: dict[str, Any] = {
            "scales": None,
            "zero_points": None,
            "INPUTS": self.inputs,
            "OUTPUTS": self.outputs,
            "ELEMENT": None,
            "GROUP": None,
            "DEPTH": 128 // weight.dtype.itemsize,
        }
        if isinstance(self.weight, Quantised):
            coded = self.weight
            if (coded.group or 0) % SMALLEST_DOT:
                raise Unsupported(f"groups of {coded.group} are no multiple of {SMALLEST_DOT}")
            self.input_quant, self.static_scales = coded.input_quant, coded.input_scale
            if coded.input_order:
                self._orders = coded.input_order.indices.to(gpu.device).contiguous()
            self.arguments |= {
                "matrix": coded.codes,
                "scales": coded.scales,
                "zero_points": coded.zero_points,
                "INPUTS": coded.stored_columns,
                "ELEMENT": coded.element.name,
                "GROUP": coded.group or coded.stored_columns,
                "DEPTH": math.gcd(self.arguments["DEPTH"], coded.group or 0),
            }
        else:
            self.arguments["matrix"] = self.weight = self.weight.contiguous()

    def tile(self, plain: Tile) -> Tile:
        return self._tiles.quantised if isinstance(self.weight, Quantised) else plain

    def prepared(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        """Inputs as the product takes them: rounded, and in the order of the stored columns.

        Static scales and orders differ by expert. Given each pair's, they make a row for each pair.
        """
        if self.input_quant:
            by_pair = None if self.static_scales is None else experts
            rounded = x.new_empty((len(x if by_pair is None else by_pair), self.inputs))
            round_rows(rounded, x, self.input_quant, self.static_scales, by_pair)
            x = rounded
        return x if self._orders is None else _reordered(x, self._orders, experts)

    def project(
        self,
        out: Tensor,
        x: Tensor,
        bias: Tensor | None = None,
        scale: float = 1.0,
        soft_cap: float | None = None,
    ) -> None:
        tokens, tile = x.shape[0], self.tile(self._tiles.head)
        if not tokens:
            return
        x, rows = self.prepared(x), SMALLEST_DOT if tokens <= SMALLEST_DOT else tile.rows
        grid = cdiv(tokens, rows), cdiv(self.outputs, tile.columns)
        splits, partials = self._splits(tokens, math.prod(grid)), None
        if splits > 1:
            partials = x.new_empty((tokens, splits, self.outputs), dtype=torch.float32)
        dense_kernels.project[grid[0], grid[1], splits](
            out,
            partials,
            x,
            bias,
            tokens,
            out.stride(0),
            x.stride(0),
            float(scale),
            **self.arguments,
            SOFT_CAP=soft_cap,
            ROWS=rows,
            COLUMNS=tile.columns,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if partials is not None:
            dense_kernels.sum_splits[tokens, cdiv(self.outputs, _SUMMED_COLUMNS)](
                out,
                partials,
                bias,
                splits,
                out.stride(0),
                float(scale),
                SOFT_CAP=soft_cap,
                OUTPUTS=self.outputs,
                MOST_SPLITS=_MOST_SPLITS,
                COLUMNS=_SUMMED_COLUMNS,
            )

    def _splits(self, tokens: int, programs: int) -> int:
        """Of the inputs. Unsplit, a decode of DeepSeek's router would be two programs."""
        if tokens > self._compute_units:  # so that the self-check can reach the unsplit kernel
            return 1
        wanted = self._compute_units * PROGRAMS_PER_UNIT // programs
        return max(1, min(wanted, self.inputs // _FEWEST_INPUTS_PER_SPLIT, _MOST_SPLITS))


def _reordered(x: Tensor, orders: Tensor, experts: Tensor | None) -> Tensor:
    """Once, so that the product's tiles can each read their inputs in runs."""
    rows, width = len(x if experts is None else experts), orders.shape[-1]
    out, columns = x.new_empty((rows, width)), min(_ELEMENTS, next_power_of_2(width))
    code_kernels.reorder_rows[rows, cdiv(width, columns)](
        out, x, orders, experts, x.stride(0), COPIES=rows // len(x), WIDTH=width, COLUMNS=columns
    )
    return out


def round_rows(
    out: Tensor,
    x: Tensor,
    input_quant: InputQuant,
    static_scales: Tensor | None,
    experts: Tensor | None = None,
) -> None:
    width = x.shape[1]
    group = input_quant.group or width
    columns = next_power_of_2(group)
    groups = max(1, _ELEMENTS // columns)
    code_kernels.round_rows[len(out), cdiv(width, group * groups)](
        out,
        x,
        static_scales,
        experts,
        out.stride(0),
        x.stride(0),
        COPIES=len(out) // len(x),
        WIDTH=width,
        GROUP=group,
        GRID=input_quant.element.value,
        IS_FP4=input_quant.element is Element.FP4,
        POWER_OF_TWO=input_quant.power_of_two,
        GROUPS=groups,
        COLUMNS=columns,
        num_warps=min(16, max(4, columns // 1024)),
    )
