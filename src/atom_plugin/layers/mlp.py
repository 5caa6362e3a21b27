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
        self.input_proj = build.gated_linear(gate, up, gating)
        self._down_proj = build.row_parallel_of(
            f"{name}.down_proj", down, bias, own, down_scale, rows
        )
        self._intermediate = build.buffer("mlp", own.stop - own.start)

    def __call__(self, out: Tensor, x: Tensor) -> None:
        intermediate = self._intermediate[: len(x)]
        self.input_proj(intermediate, x)
        self._down_proj(out, intermediate)


class SigmoidGated:
    """An MLP whose output each token scales by the sigmoid of a score of its own."""

    def __init__(self, build: Builder, name: str, hidden_size: int, mlp: GatedMLP) -> None:
        self._mlp, self.input_proj = mlp, mlp.input_proj
        self._score = build.backend.linear(build.router_weights(name, 1, hidden_size))
        self._gate = build.backend.sigmoid_gate(build.dtype, hidden_size, 1)
        self._scores = build.buffer("gate's score", 1)

    def __call__(self, out: Tensor, x: Tensor) -> None:
        self._mlp(out, x)
        self._score(self._scores[: len(x)], x)
        self._gate(out, self._scores[: len(x)])
