"""Reads this rank's part of a layer's experts, in each layout that checkpoints use."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from atom_plugin.errors import AtomError
from atom_plugin.kernels.interface import ExpertWeights, Gating, Projection
from atom_plugin.layers.builder import Builder, require_alike
from atom_plugin.quantised import Weight, combine, in_one_format, side_by_side
from atom_plugin.weights.matrices import ALL, View, fed_by_group, of_experts

_PARTS = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL_PARTS = ("w1", "w3", "w2")


@dataclass(frozen=True)
class _Interleaved:
    """GPT-OSS's tensors, still in their file."""

    names: list[str]  # of the gate, the up and the down projection
    gate_up: View
    down: View
    gate_up_bias: Tensor
    down_bias: Tensor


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
        each = []
        for expert in range(self.count):
            names, views = self._views(f"{name}.{expert}", parts, self.inner)  # which checks them
            if expert in self._held:
                each.append(self._own(names, views))
        return _weights(name, *_stacked(name, each))

    def fused(self, gate_up: str, down: str) -> ExpertWeights:
        """Two tensors for all the experts. Each one's gate comes before its up projection."""
        view, inner, held = self.build.matrices.view, self.inner, self._held_slice
        both = of_experts(view(gate_up, self.count, 2 * inner, self.hidden), held)
        gates, ups = both[..., :inner, :], both[..., inner:, :]
        parts = gates, ups, of_experts(view(down, self.count, self.hidden, inner), held)
        return _weights(gate_up, *self._own([gate_up, gate_up, down], parts))

    def interleaved(self, name: str, gating: Gating) -> ExpertWeights:
        """GPT-OSS: biased, with the gate's and up's outputs alternating.

        OpenAI stores all the experts as one, and Quark stores them one by one.
        """
        if f"{name}.0.gate_up_proj.weight" not in self.build.matrices:
            gate, up, down = self._load_interleaved(self._view_interleaved(name, fused=True))
            return ExpertWeights(gate, up, down, gating)
        each = []
        for expert in range(self.count):
            stored = self._view_interleaved(f"{name}.{expert}", fused=False)
            if expert in self._held:
                each.append(self._load_interleaved(stored))
        weights = _stacked(name, [[part.weight for part in expert] for expert in each])
        biases = [[part.bias for part in parts] for parts in zip(*each, strict=True)]
        gate, up, down = map(Projection, weights, map(_stacked_biases, biases))
        return ExpertWeights(gate, up, down, gating)

    def can_join(self, routed: str, shared: str, count: int) -> bool:
        """Whether a shared MLP that is `count` experts wide can be run as that many more."""
        matrices, mesh = self.build.matrices, self.build.mesh
        if mesh.ep_size > 1 or mesh.replicas_group:  # Its tokens need not leave their replica.
            return False
        theirs = [f"{routed}.0.{part}.weight" for part in _PARTS]
        if f"{routed}.gate_up_proj" in matrices:
            theirs = [f"{routed}.{part}_proj" for part in ("gate_up", "gate_up", "down")]
        own = [matrices.served_scheme(f"{shared}.{part}.weight") for part in _PARTS]
        return own == list(map(matrices.served_scheme, theirs)) and (count == 1 or not any(own))

    def joined(self, routed: ExpertWeights, shared: str, count: int) -> ExpertWeights:
        theirs = routed.gate.weight, routed.up.weight, routed.down.weight
        names, views = self._views(shared, _PARTS, count * self.inner)
        each = [self._own(names, views, nth * self.inner) for nth in range(count)]
        pairs = zip(theirs, _stacked(shared, each), strict=True)
        return _weights(shared, *(combine(pair, torch.cat) for pair in pairs))

    @property
    def _held(self) -> range:
        return self.build.own_experts(self.count)

    @property
    def _held_slice(self) -> slice:
        return slice(self._held.start, self._held.stop)

    def _views(self, name: str, parts: Sequence[str], width: int) -> tuple[list[str], list[View]]:
        view, names = self.build.matrices.view, [f"{name}.{part}.weight" for part in parts]
        gate, up = (view(each, width, self.hidden) for each in names[:2])
        return names, [gate, up, view(names[2], self.hidden, width)]

    def _view_interleaved(self, name: str, fused: bool) -> _Interleaved:
        """Of this rank's experts if they are `fused`, and otherwise of the one with this name."""
        checkpoint, matrices = self.build.checkpoint, self.build.matrices
        experts, held = ([self.count], self._held_slice) if fused else ([], ALL)
        weight, bias = ("", "_bias") if fused else (".weight", ".bias")

        def matrix(stored: str, outputs: int, inputs: int) -> View:
            if fused and not matrices.scheme(stored):
                return checkpoint.view(stored, *experts, inputs, outputs)[held].mT
            view = matrices.view(stored, *experts, outputs, inputs)
            return of_experts(view, held) if fused else view

        names = [f"{name}.{part}_proj{weight}" for part in ("gate_up", "gate_up", "down")]
        return _Interleaved(
            names,
            matrix(names[0], 2 * self.inner, self.hidden),
            matrix(names[2], self.hidden, self.inner),
            checkpoint.view(f"{name}.gate_up_proj{bias}", *experts, 2 * self.inner)[held],
            checkpoint.view(f"{name}.down_proj{bias}", *experts, self.hidden)[held],
        )

    def _load_interleaved(self, stored: _Interleaved) -> list[Projection]:
        names, both, down = stored.names, stored.gate_up, stored.down
        checkpoint = self.build.checkpoint
        weights = self._own(names, [both[..., ::2, :], both[..., 1::2, :], down])
        pairs = stored.gate_up_bias.unflatten(-1, (-1, 2))
        if (order := fed_by_group(down)[1]) is not None:
            pairs = pairs[..., order, :]
        own = torch.cat([pairs[..., run, :] for run in self._share(names[2], down)], dim=-2)
        adds_bias = self.build.mesh.expert_tp_rank == 0  # The ranks' slices are then summed.
        down_bias = checkpoint.load(stored.down_bias) if adds_bias else None
        return list(map(Projection, weights, [*map(checkpoint.load, own.unbind(-1)), down_bias]))

    def _share(self, name: str, down: View) -> list[slice]:
        rank, size = self.build.mesh.expert_tp_rank, self.build.mesh.expert_tp_size
        return self.build.matrices.even_share(name, down, self.inner, rank, size)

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
