"""The gated feed-forward layer: SwiGLU, or GeGLU."""

from torch import Tensor

from atom_plugin.kernels.interface import SILU, Gating
from atom_plugin.layers.builder import Builder, require_alike
from atom_plugin.weights.matrices import fed_by_group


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
        down, order = fed_by_group(
            build.matrices.view(f"{name}.down_proj.weight", hidden_size, intermediate_size)
        )
        rows = own if order is None else order[own].tolist()
        gate, up = (
            build.column_parallel(f"{name}.{part}", intermediate_size, hidden_size, bias, rows)
            for part in ("gate_proj", "up_proj")
        )
        require_alike(f"{name}.gate_proj and up_proj", [gate.weight, up.weight])
        self.input_proj = build.backend.gated_linear(gate, up, gating)
        self._down_proj = build.row_parallel_of(f"{name}.down_proj", down, bias, own, down_scale)
        self._intermediate = build.buffer("mlp", own.stop - own.start)

    def __call__(self, out: Tensor, x: Tensor) -> None:
        intermediate = self._intermediate[: len(x)]
        self.input_proj(intermediate, x)
        self._down_proj(out, intermediate)
