"""Reads this rank's slice of a layer's experts, in each layout that checkpoints use."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from atom_plugin.errors import AtomError
from atom_plugin.kernels.interface import ExpertWeights, Gating, Projection
from atom_plugin.layers.builder import Builder, require_alike
from atom_plugin.quantised import Weight, combine, in_one_format, side_by_side
from atom_plugin.weights.matrices import View, fed_by_group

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
        gates, ups = both[..., :inner, :], both[..., inner:, :]
        parts = gates, ups, view(down, self.count, self.hidden, inner)
        return _weights(gate_up, *self._own([gate_up, gate_up, down], parts))

    def interleaved(self, name: str, gating: Gating) -> ExpertWeights:
        """GPT-OSS: biased, with the gate's and up's outputs alternating.

        OpenAI stores all the experts as one, and Quark stores them one by one.
        """
        if f"{name}.0.gate_up_proj.weight" not in self.build.matrices:
            gate, up, down = self._interleaved(name, fused=True)
            return ExpertWeights(gate, up, down, gating)
        each = [self._interleaved(f"{name}.{expert}", fused=False) for expert in range(self.count)]
        weights = _stacked(name, [[part.weight for part in expert] for expert in each])
        biases = [[part.bias for part in parts] for parts in zip(*each, strict=True)]
        gate, up, down = map(Projection, weights, map(_stacked_biases, biases))
        return ExpertWeights(gate, up, down, gating)

    def can_join(self, routed: str, shared: str, count: int) -> bool:
        """Whether a shared MLP that is `count` experts wide can be run as that many more."""
        matrices = self.build.matrices
        theirs = [f"{routed}.0.{part}.weight" for part in _PARTS]
        if f"{routed}.gate_up_proj" in matrices:
            theirs = [f"{routed}.{part}_proj" for part in ("gate_up", "gate_up", "down")]
        own = [matrices.served_scheme(f"{shared}.{part}.weight") for part in _PARTS]
        return own == list(map(matrices.served_scheme, theirs)) and (count == 1 or not any(own))

    def joined(self, routed: ExpertWeights, shared: str, count: int) -> ExpertWeights:
        theirs = routed.gate.weight, routed.up.weight, routed.down.weight
        pairs = zip(theirs, _stacked(shared, self._plain(shared, _PARTS, count)), strict=True)
        return _weights(shared, *(combine(pair, torch.cat) for pair in pairs))

    def _plain(self, name: str, parts: tuple[str, str, str], count: int) -> list[list[Weight]]:
        view, width = self.build.matrices.view, count * self.inner
        names = [f"{name}.{part}.weight" for part in parts]
        gate, up = (view(each, width, self.hidden) for each in names[:2])
        down = view(names[2], self.hidden, width)
        return [self._own(names, [gate, up, down], first) for first in range(0, width, self.inner)]

    def _interleaved(self, name: str, fused: bool) -> list[Projection]:
        """Of all the experts if they are `fused`, and otherwise of the one with this name."""
        checkpoint, matrices = self.build.checkpoint, self.build.matrices
        experts = [self.count] if fused else []
        weight, bias = ("", "_bias") if fused else (".weight", ".bias")

        def matrix(stored: str, outputs: int, inputs: int) -> View:
            if fused and not matrices.scheme(stored):
                return checkpoint.view(stored, *experts, inputs, outputs).mT
            return matrices.view(stored, *experts, outputs, inputs)

        names = [f"{name}.{part}_proj{weight}" for part in ("gate_up", "gate_up", "down")]
        both = matrix(names[0], 2 * self.inner, self.hidden)
        down = matrix(names[2], self.hidden, self.inner)
        weights = self._own(names, [both[..., ::2, :], both[..., 1::2, :], down])
        pairs = checkpoint.view(f"{name}.gate_up_proj{bias}", *experts, 2 * self.inner)
        pairs = pairs.unflatten(-1, (-1, 2))
        if (order := fed_by_group(down)[1]) is not None:
            pairs = pairs[..., order, :]
        own = torch.cat([pairs[..., run, :] for run in self._share(names[2], down)], dim=-2)
        down_bias = self.build.bias_once(f"{name}.down_proj{bias}", *experts, self.hidden)
        return list(map(Projection, weights, [*map(checkpoint.load, own.unbind(-1)), down_bias]))

    def _share(self, name: str, down: View) -> list[slice]:
        tp_group = self.build.tp_group
        return self.build.matrices.even_share(name, down, self.inner, tp_group.rank, tp_group.size)

    def _own(self, names: Sequence[str], views: Sequence[View], first: int = 0) -> list[Weight]:
        """This rank's part of a gate, an up and a down projection, from feature `first` on."""
        down, order = fed_by_group(views[2])
        load_gate, load_up, load_down = (
            functools.partial(self.build.matrices.load_part, name, view)
            for name, view in zip(names, [*views[:2], down], strict=True)
        )
        share = self._share(names[2], down)
        runs = [slice(first + run.start, first + run.stop) for run in share]
        rows = [run if order is None else order[run].tolist() for run in runs]
        gates, ups = ([load(rows=each) for each in rows] for load in (load_gate, load_up))
        downs = [load_down(columns=run) for run in runs]
        if len(runs) == 1:  # Joining would copy them.
            return [*gates, *ups, *downs]
        by_rows = functools.partial(torch.cat, dim=-2)
        return [combine(gates, by_rows), combine(ups, by_rows), side_by_side(downs)]


def _stacked(name: str, experts: Sequence[Sequence[Weight]]) -> list[Weight]:
    parts = list(zip(*experts, strict=True))
    for part in parts:
        if not in_one_format(*part):
            raise AtomError(
                f"the experts of {name} are run as one, so they must be quantised alike"
            )
    return [combine(part, torch.stack) for part in parts]


def _stacked_biases(biases: Sequence[Tensor | None]) -> Tensor | None:
    held = [bias for bias in biases if bias is not None]
    return torch.stack(held) if held else None


def _weights(name: str, gate: Weight, up: Weight, down: Weight) -> ExpertWeights:
    require_alike(f"the gates and up projections of {name}", [gate, up])
    return ExpertWeights(Projection(gate), Projection(up), Projection(down))
