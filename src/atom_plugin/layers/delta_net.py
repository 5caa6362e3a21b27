"""The gated delta net: linear attention, whose state does not grow with the context."""

from dataclasses import replace

import torch
from torch import Tensor

from atom_plugin.contract import DeltaNetSpec
from atom_plugin.kernels.interface import DeltaNetWeights, Projection
from atom_plugin.layers.builder import Builder
from atom_plugin.layers.state import RecurrentState
from atom_plugin.weights.sharding import delta_net_share


class GatedDeltaNet:
    """It is given the whole model's `spec`, and runs this rank's heads.

    If `interleaved`, the input projections are stored key head by key head, as in Qwen3-Next.
    """

    def __init__(
        self,
        build: Builder,
        name: str,
        hidden_size: int,
        spec: DeltaNetSpec,
        eps: float,
        interleaved: bool,
    ) -> None:
        own = replace(delta_net_share(spec, build.tp_group.size), max_drafts=build.limits.drafts)
        reader = _Reader(build, name, hidden_size, spec)
        self._state = RecurrentState(own, build.backend.delta_net(own, reader.weights(eps)))
        self.state = {name: self._state}
        self.input_proj = build.merged_linear(
            *(reader.interleaved() if interleaved else reader.apart())
        )
        self._out_proj = build.row_parallel(
            f"{name}.out_proj", hidden_size, spec.value_size, False, reader.own(spec.value_size)
        )
        self._projected = build.buffer("delta net's input", own.input_size)
        self._attended = build.buffer("attended", own.value_size)

    def __call__(self, out: Tensor, x: Tensor) -> None:
        projected, attended = self._projected[: len(x)], self._attended[: len(x)]
        self.input_proj(projected, x)
        self._state.kernel.run(attended, projected, *self._state.binding)
        self._out_proj(out, attended)


class _Reader:
    """Reads a rank's rows in the order q, k, v, z, b, a. The last two are never quantised here."""

    def __init__(self, build: Builder, name: str, hidden_size: int, spec: DeltaNetSpec) -> None:
        self._build, self._name, self._hidden_size, self._spec = build, name, hidden_size, spec
        self._qkv = self._rows(1, spec.key_size, spec.key_size, spec.value_size)

    def own(self, total: int) -> slice:
        each = total // self._build.tp_group.size
        return slice(self._build.tp_group.rank * each, (self._build.tp_group.rank + 1) * each)

    def weights(self, eps: float) -> DeltaNetWeights:
        spec, checkpoint = self._spec, self._build.checkpoint

        def floats(part: str, *shape: int, rows: slice | list[int]) -> Tensor:
            view = checkpoint.view(f"{self._name}.{part}", *shape)
            return checkpoint.load(view[rows], torch.float32)

        conv = floats("conv1d.weight", spec.channels, 1, spec.conv_width, rows=self._qkv)
        heads = self.own(spec.value_heads)
        return DeltaNetWeights(
            conv_weight=conv[:, 0].t().contiguous(),
            decay_rate=floats("A_log", spec.value_heads, rows=heads).exp(),
            dt_bias=floats("dt_bias", spec.value_heads, rows=heads),
            norm_weight=floats("norm.weight", spec.value_dim, rows=slice(None)),
            eps=eps,
        )

    def apart(self) -> list[Projection]:
        spec, heads = self._spec, self.own(self._spec.value_heads)
        return [
            self._large("qkv", spec.channels, self._qkv),
            self._large("z", spec.value_size, self.own(spec.value_size)),
            *(self._small(part, spec.value_heads, heads) for part in "ba"),
        ]

    def interleaved(self) -> list[Projection]:
        spec, groups = self._spec, self._spec.key_heads
        qkvz = spec.key_size, spec.key_size, spec.value_size, spec.value_size
        ba = spec.value_heads, spec.value_heads
        return [
            self._large("qkvz", sum(qkvz), self._rows(groups, *qkvz)),
            self._small("ba", sum(ba), self._rows(groups, *ba)),
        ]

    def _rows(self, groups: int, *sizes: int) -> list[int]:
        """Part after part, of a matrix whose rows are `groups` times a piece of each part."""
        by_group = torch.arange(sum(sizes), device="cpu").view(groups, -1)
        parts = by_group.split([size // groups for size in sizes], dim=1)
        return torch.cat([part.flatten()[self.own(part.numel())] for part in parts]).tolist()

    def _large(self, part: str, outputs: int, rows: slice | list[int]) -> Projection:
        name = f"{self._name}.in_proj_{part}"
        return self._build.column_parallel(name, outputs, self._hidden_size, rows=rows)

    def _small(self, part: str, outputs: int, rows: slice | list[int]) -> Projection:
        name = f"{self._name}.in_proj_{part}"
        return self._build.router_weights(name, outputs, self._hidden_size, rows=rows)
