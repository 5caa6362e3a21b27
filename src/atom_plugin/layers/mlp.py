"""The gated feed-forward layer: SwiGLU, or GeGLU."""

from torch import Tensor

from atom_plugin.kernels.interface import SILU, Gating
from atom_plugin.layers.builder import Builder, require_alike


class GatedMLP:
    def __init__(
        self,
        build: Builder,
        name: str,
        hidden_size: int,
        intermediate_size: int,
        *,
        bias: bool = False,
        gating: Gating = SILU,
        down_scale: float = 1.0,
    ) -> None:
        own = build.share(intermediate_size)
        gate = build.column_parallel(f"{name}.gate_proj", intermediate_size, hidden_size, bias, own)
        up = build.column_parallel(f"{name}.up_proj", intermediate_size, hidden_size, bias, own)
        require_alike(f"{name}.gate_proj and up_proj", [gate.weight, up.weight])
        self.input_proj = build.backend.gated_linear(gate, up, gating)
        self._down_proj = build.row_parallel(
            f"{name}.down_proj", hidden_size, intermediate_size, bias, own, down_scale
        )
        self._intermediate = build.buffer("mlp", own.stop - own.start)

    def __call__(self, out: Tensor, x: Tensor) -> None:
        intermediate = self._intermediate[: len(x)]
        self.input_proj(intermediate, x)
        self._down_proj(out, intermediate)
