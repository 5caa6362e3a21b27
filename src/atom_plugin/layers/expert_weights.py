"""Reads this rank's slice of a layer's experts, in each layout that checkpoints use."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from atom_plugin.kernels.interface import ExpertWeights, Gating, Projection
from atom_plugin.layers.builder import Builder, require_alike
from atom_plugin.quantised import Weight, combine
from atom_plugin.weights.matrices import columns

_PARTS = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL_PARTS = ("w1", "w3", "w2")


@dataclass(frozen=True)
class ExpertReader:
    build: Builder
    count: int
    hidden: int
    inner: int

    def read(self, name: str) -> ExpertWeights:
        """Fused as transformers keeps them, or else one by one."""
        if f"{name}.gate_up_proj" in self.build.matrices:
            return self.fused(f"{name}.gate_up_proj", f"{name}.down_proj")
        parts = _MIXTRAL_PARTS if f"{name}.0.w1.weight" in self.build.matrices else _PARTS
        each = [self._plain(f"{name}.{expert}", parts, 1)[0] for expert in range(self.count)]
        return _weights(name, *_stacked(name, each))

    def fused(self, gate_up: str, down: str) -> ExpertWeights:
        """Two tensors for all the experts. Each one's gate comes before its up projection."""
        view, inner = self.build.matrices.view, self.inner
        both = view(gate_up, self.count, 2 * inner, self.hidden)
        parts = both[:, :inner], both[:, inner:], view(down, self.count, self.hidden, inner)
        return _weights(gate_up, *self._own(down, *parts))

    def interleaved(self, name: str, gating: Gating) -> ExpertWeights:
        """GPT-OSS: fused and biased, with the gate's and up's outputs alternating."""
        checkpoint, matrices = self.build.checkpoint, self.build.matrices

        def matrix(part: str, outputs: int, inputs: int) -> Weight:
            if matrices.scheme(f"{name}.{part}"):
                return matrices.view(f"{name}.{part}", self.count, outputs, inputs)
            return checkpoint.view(f"{name}.{part}", self.count, inputs, outputs).mT

        both = matrix("gate_up_proj", 2 * self.inner, self.hidden)
        down = matrix("down_proj", self.hidden, self.inner)
        gate, up, down = self._own(name, both[:, ::2], both[:, 1::2], down)
        biases = checkpoint.view(f"{name}.gate_up_proj_bias", self.count, 2 * self.inner)
        gate_bias, up_bias = (
            checkpoint.load(biases[:, i::2][:, self.build.share(self.inner)]) for i in (0, 1)
        )
        down_bias = self.build.bias_once(f"{name}.down_proj_bias", self.count, self.hidden)
        parts = Projection(gate, gate_bias), Projection(up, up_bias), Projection(down, down_bias)
        return ExpertWeights(*parts, gating)

    def can_join(self, routed: str, shared: str, count: int) -> bool:
        """Whether a shared MLP that is `count` experts wide can be run as that many more."""
        matrices = self.build.matrices
        theirs = [f"{routed}.0.{part}.weight" for part in _PARTS]
        if f"{routed}.gate_up_proj" in matrices:
            theirs = [f"{routed}.{part}_proj" for part in ("gate_up", "gate_up", "down")]
        own = [matrices.scheme(f"{shared}.{part}.weight") for part in _PARTS]
        return own == list(map(matrices.scheme, theirs)) and (count == 1 or not any(own))

    def joined(self, routed: ExpertWeights, shared: str, count: int) -> ExpertWeights:
        theirs = routed.gate.weight, routed.up.weight, routed.down.weight
        pairs = zip(theirs, _stacked(shared, self._plain(shared, _PARTS, count)), strict=True)
        return _weights(shared, *(combine(pair, torch.cat) for pair in pairs))

    def _plain(self, name: str, parts: tuple[str, str, str], count: int) -> list[list[Weight]]:
        view, width = self.build.matrices.view, count * self.inner
        gate, up = (view(f"{name}.{part}.weight", width, self.hidden) for part in parts[:2])
        down = view(f"{name}.{parts[2]}.weight", self.hidden, width)
        return [self._own(name, gate, up, down, first) for first in range(0, width, self.inner)]

    def _own(
        self, name: str, gate: Weight, up: Weight, down: Weight, first: int = 0
    ) -> list[Weight]:
        share = self.build.share(self.inner)
        owned = slice(first + share.start, first + share.stop)
        parts = gate[..., owned, :], up[..., owned, :], columns(name, down, owned)
        return list(map(self.build.matrices.load, parts))


def _stacked(name: str, experts: Sequence[Sequence[Weight]]) -> list[Weight]:
    parts = list(zip(*experts, strict=True))
    for part in parts:
        require_alike(f"the experts of {name}", part)
    return [combine(part, torch.stack) for part in parts]


def _weights(name: str, gate: Weight, up: Weight, down: Weight) -> ExpertWeights:
    require_alike(f"the gates and up projections of {name}", [gate, up])
    return ExpertWeights(Projection(gate), Projection(up), Projection(down))
