"""The Triton back end's router and experts."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from atom_plugin.kernels import interface
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import (
    ExpertChoice,
    ExpertWeights,
    Projection,
    Routing,
    Unsupported,
)
from atom_plugin.kernels.triton import moe_kernels as kernels
from atom_plugin.kernels.triton.matrix import Matrix
from atom_plugin.kernels.triton.tiles import SMALLEST_DOT, tiles_for
from atom_plugin.quantised import combine


class TritonRouter:
    def __init__(
        self, table: interface.Vocabulary, bias: Tensor | None, routing: Routing, gpu: Gpu
    ) -> None:
        self._table, self._routing = table, routing
        self._biases = [
            None if each is None else each.to(gpu.device)
            for each in (bias, routing.correction_bias)
        ]

    def __call__(self, choice: ExpertChoice, x: Tensor) -> None:
        routing, (scores, ids, weights) = self._routing, choice
        self._table.logits(scores, x)
        kernels.route[(x.shape[0],)](
            ids,
            weights,
            scores,
            *self._biases,
            ids.stride(0),
            weights.stride(0),
            scores.stride(0),
            float(routing.scale),
            EXPERTS=scores.shape[1],
            CHOSEN=routing.top_k,
            SHARED=routing.shared,
            NORMALISE=routing.renormalize,
            GROUPS=routing.n_group,
            GROUPS_KEPT=routing.topk_group,
            COLUMNS=next_power_of_2(scores.shape[1]),
            SLOTS=next_power_of_2(routing.slots),
            num_warps=1,
        )


class TritonExperts:
    def __init__(self, weights: ExpertWeights, gpu: Gpu) -> None:
        gate, up, down = weights.gate, weights.up, weights.down

        def alternating(parts: Sequence[Tensor]) -> Tensor:
            return torch.stack(list(parts), dim=2).flatten(1, 2).to(gpu.device)

        biases = None
        if gate.bias is not None or up.bias is not None:
            biases = alternating(biases_of(gate, up))
        self._gate_up = Matrix(combine([gate.weight, up.weight], alternating), gpu), biases
        biases = None if down.bias is None else down.bias.to(gpu.device).contiguous()
        self._down = Matrix(down.weight, gpu), biases
        if weights.gating.cubic:
            raise Unsupported("its experts have no GELU")
        self._gating, self._tile = weights.gating, tiles_for(gpu.arch).experts
        self._experts = torch.arange(len(down.weight) + 1, dtype=torch.int32, device=gpu.device)
        self._first, self._holds_all = weights.first, not weights.elsewhere
        self._most_in_small_tiles = SMALLEST_DOT * weights.total  # of pairs
        self.own_rounding = None
        self.token_counts = [SMALLEST_DOT]
        if (tokens := self._most_in_small_tiles // weights.slots + 1) <= weights.max_tokens:
            self.token_counts.append(tokens)

    def __call__(self, out: Tensor, x: Tensor, choice: ExpertChoice) -> None:
        (tokens, slots), (count, hidden, inner) = choice.ids.shape, self._down[0].weight.shape
        if not tokens:
            return
        chosen, gating = choice.ids.contiguous().flatten(), self._gating
        if not self._holds_all:  # Another rank's pairs are sorted last, where no tile reaches.
            chosen = chosen - self._first
            chosen = torch.where(chosen < 0, count, chosen)
        ids, pairs = chosen.sort()
        chosen = chosen if self._holds_all else chosen.clamp(max=count - 1)
        starts = torch.searchsorted(ids, self._experts, out_int32=True)

        def project(
            out: Tensor, x: Tensor, matrix: Matrix, biases: Tensor | None, weights: Tensor | None
        ) -> None:
            x, tile = matrix.prepared(x, chosen), matrix.tile(self._tile)
            rows = SMALLEST_DOT if len(pairs) <= self._most_in_small_tiles else tile.rows
            kernels.project_pairs[len(pairs) // rows + count, cdiv(matrix.outputs, tile.columns)](
                out,
                x,
                biases,
                weights,
                pairs,
                starts,
                x.stride(0),
                *map(float, (gating.slope, gating.limit, gating.offset)),
                **matrix.arguments,
                EXPERTS=count,
                SLOTS=len(pairs) // len(x),
                ROWS=rows,
                COLUMNS=tile.columns,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )

        # Sized by the step's shape alone, so a graph takes them from its own pool.
        gated = x.new_empty((len(pairs), inner))
        results = (x.new_empty if self._holds_all else x.new_zeros)((tokens, slots, hidden))
        project(gated, x, *self._gate_up, None)
        project(results, gated, *self._down, choice.weights.contiguous())
        torch.sum(results, dim=1, out=out)


def biases_of(*parts: Projection) -> list[Tensor]:
    """With zeros for a part that has none. One of them must have."""
    some = next(part.bias for part in parts if part.bias is not None)
    return [torch.zeros_like(some) if part.bias is None else part.bias for part in parts]
