"""Experts that several replicas share. Each replica has requests, and attention, of its own."""

import torch
from torch import Tensor

from atom_plugin.contract import TensorParallelGroup
from atom_plugin.kernels.interface import Linear
from atom_plugin.layers.builder import Builder


class AcrossReplicas:
    """Runs this rank's experts on every replica's tokens. All ranks must call it, in every step.

    Tokens are gathered as a sum with zeros, so steps of unequal sizes need no padding.
    """

    def __init__(
        self, build: Builder, group: TensorParallelGroup, experts: Linear, hidden_size: int
    ) -> None:
        self._build, self._group, self._experts = build, group, experts
        self._inputs = build.expert_buffer("every replica's inputs", hidden_size)
        self._results = build.expert_buffer("every replica's results", hidden_size)
        self._zeros = torch.zeros_like(self._inputs[:1])
        build.shared_by_replicas.append(self)

    def __call__(self, out: Tensor, x: Tensor) -> None:
        """A replica's first rank writes the whole sum, and its others write zeros."""
        backend, counts = self._build.backend, self._build.replica_tokens
        start, total = sum(counts[: self._build.mesh.replica]), sum(counts)
        own, speaks = slice(start, start + len(x)), self._build.tp_group.rank == 0
        inputs, results = self._inputs[:total], self._results[:total]
        backend.copy(inputs, self._zeros.expand_as(inputs))
        if speaks:
            backend.copy(inputs[own], x)
        self._experts(results, backend.all_reduce(self._group, inputs))
        summed = backend.all_reduce(self._group, results)
        backend.copy(out, summed[own] if speaks else self._zeros.expand_as(out))
