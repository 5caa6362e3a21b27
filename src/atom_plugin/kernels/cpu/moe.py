"""The `cpu` back end's router and experts."""

import torch
from torch import Tensor

from atom_plugin.kernels.cpu import abi
from atom_plugin.kernels.cpu.library import Library
from atom_plugin.kernels.cpu.memory import Arena
from atom_plugin.kernels.cpu.packed import Packed
from atom_plugin.kernels.interface import (
    ExpertChoice,
    ExpertWeights,
    Projection,
    Routing,
    Unsupported,
)


class Router:
    def __init__(
        self, library: Library, arena: Arena, projection: Projection, routing: Routing
    ) -> None:
        count = len(projection.weight)
        _require_few_enough(count)
        if why_invalid := routing.why_invalid(count):
            raise ValueError(why_invalid)
        self._library, self._routing = library, routing
        self._score = Packed(library, arena, projection)

    def __call__(self, choice: ExpertChoice, x: Tensor) -> None:
        routing, tokens, count = self._routing, x.shape[0], self._score.outputs
        bias = routing.correction_bias
        self._score.logits(choice.scores, x)
        self._library.call(
            abi.Route(
                tokens=tokens,
                experts=count,
                top_k=routing.top_k,
                shared=routing.shared,
                n_group=routing.n_group,
                topk_group=routing.topk_group,
                renormalize=routing.renormalize,
                scale=routing.scale,
                correction_bias=(
                    None
                    if bias is None
                    else abi.pointer("correction_bias", bias, torch.float32, count)
                ),
                scores=abi.rows("scores", choice.scores, torch.float32, tokens, count),
                **_choice_rows(choice, tokens, routing.slots),
            )
        )


class Experts:
    def __init__(self, library: Library, arena: Arena, weights: ExpertWeights) -> None:
        gate, down = weights.gate.weight, weights.down.weight
        _require_few_enough(len(gate))
        if (len(gate), *gate.shape[:0:-1]) != down.shape or gate.dtype != down.dtype:
            raise ValueError("the experts' down projections do not match their gates")
        self._library, self._first, self._total = library, weights.first, weights.total
        self._gate_up = Packed(library, arena, weights.gate, weights.up, gating=weights.gating)
        self._down = Packed(library, arena, weights.down)

    def __call__(self, out: Tensor, x: Tensor, choice: ExpertChoice) -> None:
        down, tokens, slots = self._down, x.shape[0], choice.ids.shape[1]
        self._library.call(
            abi.Experts(
                gate_up=self._gate_up.weights,
                down=down.weights,
                first=self._first,
                count=down.count,
                total=self._total,
                tokens=tokens,
                slots=slots,
                x=abi.rows("x", x, down.dtype, tokens, down.outputs),
                out=abi.rows("out", out, down.dtype, tokens, down.outputs),
                **_choice_rows(choice, tokens, slots),
            )
        )


def _choice_rows(choice: ExpertChoice, tokens: int, slots: int) -> dict[str, abi.Rows]:
    return {
        "ids": abi.rows("ids", choice.ids, torch.int32, tokens, slots),
        "weights": abi.rows("weights", choice.weights, torch.float32, tokens, slots),
    }


def _require_few_enough(count: int) -> None:
    if count > abi.MAX_EXPERTS:
        raise Unsupported(f"the cpu back end takes up to {abi.MAX_EXPERTS} experts")
