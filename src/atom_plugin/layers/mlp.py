"""The gated feed-forward block."""

from torch import Tensor

from atom_plugin.layers.builder import Builder, require_alike


class GatedMLP:
    def __init__(
        self, build: Builder, name: str, hidden: int, inner: int, bias: bool = False
    ) -> None:
        owned = build.share(inner)
        gate, up = (
            build.projection(f"{name}.{part}_proj", inner, hidden, bias, owned)
            for part in ("gate", "up")
        )
        require_alike(f"{name}.gate_proj and up_proj", [gate.weight, up.weight])
        self._gate_up = build.backend.gated_linear(gate, up)
        self._down = build.backend.linear(
            build.partial_projection(f"{name}.down_proj", hidden, inner, bias, owned)
        )
        self._inner = build.buffer("mlp", owned.stop - owned.start)

    def __call__(self, out: Tensor, x: Tensor) -> None:
        inner = self._inner[: len(x)]
        self._gate_up(inner, x)
        self._down(out, inner)
