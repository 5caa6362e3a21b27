"""A matrix on the GPU, plain or quantised, as our GEMM kernels take it."""

import math
from typing import Any

from torch import Tensor
from triton import cdiv, next_power_of_2

from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import Unsupported
from atom_plugin.kernels.triton import code_kernels, dense_kernels
from atom_plugin.kernels.triton.tiles import SMALLEST_DOT, Tile, tiles_for
from atom_plugin.quantised import Element, InputQuant, Quantised, Weight

_ELEMENTS = 2048  # what one program rounds, where groups are shorter than this


class Matrix:
    def __init__(self, weight: Weight, gpu: Gpu) -> None:
        self.weight = weight.to(gpu.device)
        self.outputs, self.inputs = weight.shape[-2:]
        self._tiles = tiles_for(gpu.arch)
        depth, self.input_quant, self.static_scales = 128 // weight.dtype.itemsize, None, None
        self.arguments: dict[str, Any] = {"INPUTS": self.inputs, "OUTPUTS": self.outputs}
        if isinstance(self.weight, Quantised):
            coded = self.weight
            if (coded.group or 0) % SMALLEST_DOT:
                raise Unsupported(f"groups of {coded.group} are no multiple of {SMALLEST_DOT}")
            depth, self.input_quant = math.gcd(depth, coded.group or 0), coded.input_quant
            self.static_scales = coded.input_scale
            self.arguments |= {"matrix": coded.codes, "scales": coded.scales}
            self.arguments |= {"ELEMENT": coded.element.name, "GROUP": coded.group or self.inputs}
        else:
            self.weight = self.weight.contiguous()
            self.arguments |= {
                "matrix": self.weight,
                "scales": None,
                "ELEMENT": None,
                "GROUP": None,
            }
        self.arguments["DEPTH"] = depth

    def tile(self, plain: Tile) -> Tile:
        return self._tiles.quantised if isinstance(self.weight, Quantised) else plain

    def rounded(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        """Static scales differ by expert, so given each pair's, the result has a row a pair."""
        if self.input_quant is None:
            return x
        by_pair = experts is not None and self.static_scales is not None
        out = x.new_empty(
            (experts.numel() if experts is not None and by_pair else len(x), self.inputs)
        )
        round_rows(out, x, self.input_quant, self.static_scales, experts if by_pair else None)
        return out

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
        x, rows = self.rounded(x), SMALLEST_DOT if tokens <= SMALLEST_DOT else tile.rows
        dense_kernels.project[cdiv(tokens, rows), cdiv(self.outputs, tile.columns)](
            out,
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
