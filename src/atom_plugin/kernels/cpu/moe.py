"""The `cpu` back end's router and experts."""

import torch
from torch import Tensor

from atom_plugin.kernels.cpu import abi
from atom_plugin.kernels.cpu.library import Library
from atom_plugin.kernels.cpu.memory import Arena
from atom_plugin.kernels.cpu.packed import Packed
from atom_plugin.kernels.interface import Choice, ExpertWeights, Projection, Routing, Unsupported


class Router:
    def __init__(
        self, library: Library, arena: Arena, projection: Projection, routing: Routing
    ) -> None:
        count = len(projection.weight)
        _require_few_enough(count)
        if misfit := routing.misfit(count):
            raise ValueError(misfit)
        self._library, self._routing = library, routing
        self._score = Packed(library, arena, projection)

    def __call__(self, choice: Choice, x: Tensor) -> None:
        routing, tokens, count = self._routing, x.shape[0], self._score.outputs
        bias = routing.sigmoid_bias
        self._score.logits(choice.scores, x)
        self._library.call(
            abi.Route(
                *(tokens, count, routing.chosen, routing.shared),
                *(routing.groups, routing.groups_kept, routing.normalise, routing.scale),
                None if bias is None else abi.pointer("sigmoid_bias", bias, torch.float32, count),
                abi.rows("scores", choice.scores, torch.float32, tokens, count),
                *_choice_rows(choice, tokens, routing.slots),
            )
        )


class Experts:
    def __init__(self, library: Library, arena: Arena, weights: ExpertWeights) -> None:
        gate, down = weights.gate.weight, weights.down.weight
        _require_few_enough(len(gate))
        if (len(gate), *gate.shape[:0:-1]) != down.shape or gate.dtype != down.dtype:
            raise ValueError("the experts' down projections do not match their gates")
        self._library = library
        self._gate_up = Packed(library, arena, weights.gate, weights.up, gating=weights.gating)
        self._down = Packed(library, arena, weights.down)

    def __call__(self, out: Tensor, x: Tensor, choice: Choice) -> None:
        down, tokens, slots = self._down, x.shape[0], choice.ids.shape[1]
        self._library.call(
            abi.Experts(
                *(self._gate_up.weights, down.weights, down.count, tokens, slots),
                abi.rows("x", x, down.dtype, tokens, down.outputs),
                abi.rows("out", out, down.dtype, tokens, down.outputs),
                *_choice_rows(choice, tokens, slots),
            )
        )


def _choice_rows(choice: Choice, tokens: int, slots: int) -> tuple[abi.Rows, abi.Rows]:
    ids = abi.rows("ids", choice.ids, torch.int32, tokens, slots)
    return ids, abi.rows("weights", choice.weights, torch.float32, tokens, slots)


def _require_few_enough(count: int) -> None:
    if count > abi.MAX_EXPERTS:
        raise Unsupported(f"the cpu back end takes up to {abi.MAX_EXPERTS} experts")
