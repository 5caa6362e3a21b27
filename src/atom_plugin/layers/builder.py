"""What a layer is built from: this rank's part of the checkpoint, a back end, shared buffers."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec, Limits, Ranks
from atom_plugin.errors import AtomError
from atom_plugin.kernels.interface import Backend, Linear, Norm, Projection
from atom_plugin.quantised import Weight, alike, combine
from atom_plugin.weights import sharding
from atom_plugin.weights.checkpoint import Checkpoint
from atom_plugin.weights.matrices import Matrices, columns

_ALL = slice(None)


class Builder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        matrices: Matrices,
        backend: Backend,
        limits: Limits,
        ranks: Ranks,
        fp8_cache: bool,
    ) -> None:
        self.checkpoint, self.matrices = checkpoint, matrices
        self.backend = backend
        self.limits = limits
        self.ranks = ranks
        self.dtype, self.fp8_cache = checkpoint.dtype, fp8_cache
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def buffer(self, role: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """[max tokens, width]. Layers run one after another, so a role needs only one buffer."""
        if (role, width) not in self._buffers:
            self._buffers[role, width] = torch.empty(
                self.limits.tokens, width, dtype=dtype or self.dtype, device=self.backend.device
            )
        return self._buffers[role, width]

    def share(self, total: int) -> slice:
        return sharding.share(total, self.ranks.rank, self.ranks.size, self.matrices.unit)

    def spec(self, name: str, *sizes: Any, **options: Any) -> AttentionSpec:
        """From heads, KV heads, their size and the scale, with the cache that the host has."""
        scales = self.matrices.cache_scales(name, self.fp8_cache)
        if options.get("latent") is not None:
            scales = scales[0], scales[0]
        options |= {"dtype": self.dtype, "fp8": self.fp8_cache, "cache_scales": scales}
        return AttentionSpec(*sizes, **options)

    def projection(
        self,
        name: str,
        outputs: int,
        inputs: int,
        bias: bool = False,
        rows: slice | list[int] = _ALL,
        as_stored: bool = False,
    ) -> Projection:
        """A projection that gives this rank the outputs in `rows`."""
        stored = self.matrices.view(f"{name}.weight", outputs, inputs)
        weight = self.matrices.load(stored[rows], as_stored)
        view, load = self.checkpoint.view, self.checkpoint.load
        return Projection(weight, load(view(f"{name}.bias", outputs)[rows]) if bias else None)

    def scorer(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Projection:
        """A small projection that a choice hangs on, which we therefore never quantise."""
        return self.projection(name, outputs, inputs, bias, as_stored=True)

    def partial_projection(
        self, name: str, outputs: int, inputs: int, bias: bool, part: slice, scale: float = 1.0
    ) -> Projection:
        """A projection of the inputs in `part`, whose outputs `sum_over_ranks` completes."""
        weight = columns(name, self.matrices.view(f"{name}.weight", outputs, inputs), part)
        once = self.bias_once(f"{name}.bias", outputs) if bias else None
        return Projection(self.matrices.load(weight), once, scale)

    def bias_once(self, name: str, *shape: int) -> Tensor | None:
        """A bias that is added before the ranks are summed, and so by one of them."""
        view = self.checkpoint.view(name, *shape)
        return self.checkpoint.load(view) if self.ranks.rank == 0 else None

    def side_by_side(self, *parts: Projection) -> Linear:
        """Several projections of one input: one op, unless they are in different formats."""
        weights, biases = [p.weight for p in parts], [p.bias for p in parts if p.bias is not None]
        if alike(*weights) and len(biases) in (0, len(parts)):
            bias = torch.cat(biases) if biases else None
            return self.backend.linear(Projection(combine(weights, torch.cat), bias))
        ops, widths = list(map(self.backend.linear, parts)), list(map(len, weights))

        def one_by_one(out: Tensor, x: Tensor) -> None:
            for op, piece in zip(ops, out.split(widths, dim=1), strict=True):
                op(piece, x)

        return one_by_one

    def sum_over_ranks(self, x: Tensor) -> None:
        if self.ranks.size > 1:
            self.backend.between_ops(functools.partial(self.ranks.all_reduce, x))

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return self.backend.norm(self.checkpoint.take(f"{name}.weight", width), eps)


def require_alike(what: str, weights: Sequence[Weight]) -> None:
    if not alike(*weights):
        raise AtomError(f"{what} are run as one, so they must be quantised alike")
