"""Decode steps on the `cpu` back end, in buffers that never move.

A host builds each step out of dozens of small tensors, in caches that the weights have just
flushed. Here a shell writes a few integers a request, and replays two recordings.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from atom_plugin.contract import Batch, Sampling
from atom_plugin.hosts.loading import HostedModel
from atom_plugin.hosts.seams import Host
from atom_plugin.kernels import selection
from atom_plugin.kernels.cpu.sampler import Sampler
from atom_plugin.kernels.interface import NO_TOKEN, Plan
from atom_plugin.log import logger
from atom_plugin.models.model import LARGEST_KEPT, Model, Task
from atom_plugin.scheduling.ledger import NAN_TOKEN, NONE_ALLOWED_TOKEN

MOST_ROWS = LARGEST_KEPT


def can_serve(host: Host, model: object) -> bool:
    """It goes round code of the host's, which in a version that we have not read may do more."""
    return (
        host.version in host.supported
        and isinstance(model, HostedModel)
        and model.speculator is None
        and model.decoder.task is Task.GENERATE
        and model.decoder.is_first
        and model.decoder.is_last
        and model.decoder.build.mesh.replicas == 1
        and selection.backend().name == "cpu"
    )


@dataclass(frozen=True)
class Group:
    """Layers that share a block table."""

    plans: Sequence[Plan]
    table_width: int


class SteadyDecode:
    def __init__(self, model: Model, groups: Sequence[Group], top_p_of_whole: bool) -> None:
        self.model, self.groups, self.top_p_of_whole = model, groups, top_p_of_whole
        # Steps of every size share the large buffers, of which only what is written takes memory.
        vocabulary = model.family.config["vocab_size"]
        self.logits = torch.empty(MOST_ROWS, vocabulary, dtype=torch.float32)
        self.tables = [torch.empty(MOST_ROWS, g.table_width, dtype=torch.int32) for g in groups]
        self._steps: dict[int, DecodeStep] = {}
        if model.build.tp_group.rank == 0:
            logger.info("atom: steady decode is in use")

    def enter(self, rows: int) -> "DecodeStep":
        """Points the plans at a step of this size. Any other step points them away again."""
        if rows not in self._steps:
            self._steps[rows] = DecodeStep(self, rows)
        step = self._steps[rows]
        for group, batch in zip(self.groups, step.batches, strict=True):
            for plan in group.plans:
                plan.update(batch)
        return step


class DecodeStep:
    """One token for each of `rows` requests. A shell fills the arrays, and calls `forward`."""

    def __init__(self, shared: SteadyDecode, rows: int) -> None:
        def column(dtype: type) -> np.ndarray:
            return np.zeros(rows, dtype)

        self.token_ids, self.positions, self.seq_lens = (column(np.int64) for _ in range(3))
        # One of each for a group.
        self.slots = [column(np.int64) for _ in shared.groups]
        self.tables = [table[:rows].numpy() for table in shared.tables]
        self.temperature, self.top_p, self.min_p = (column(np.float32) for _ in range(3))
        self.top_k, self.seeds, self.sampled = (column(np.int64) for _ in range(3))
        self.logits = shared.logits[:rows]

        view, backend = torch.from_numpy, shared.model.build.backend
        starts, positions = torch.arange(rows + 1), view(self.positions)
        self.batches = [
            Batch(starts, view(self.seq_lens), positions, view(table), view(slots), 1)
            for table, slots in zip(self.tables, self.slots, strict=True)
        ]
        self._replay = shared.model.record(view(self.token_ids), self.logits)
        self.rope_offsets = column(np.int64)  # An image takes fewer positions than it has tokens.
        by_axis = shared.model.build.rope_positions
        self._rope_positions = None if by_axis is None else by_axis[:rows].numpy().T
        sampling = Sampling(
            temperature=view(self.temperature),
            top_k=view(self.top_k),
            top_p=view(self.top_p),
            min_p=view(self.min_p),
            seeds=view(self.seeds),
            positions=positions,
            top_p_of_whole=shared.top_p_of_whole,
        )
        sampler = backend.sampler()
        assert isinstance(sampler, Sampler)
        self._sample = backend.record(
            functools.partial(sampler.sample_into, view(self.sampled), self.logits, sampling)
        )

    def forward(self) -> None:
        if self._rope_positions is not None:
            self._rope_positions[:] = self.positions + self.rope_offsets
        self._replay()

    def sample(self) -> list[int]:
        """Fills `sampled` from `logits`. A row that leaves no token gets the ledger's marker."""
        self._sample()
        while NO_TOKEN in (tokens := self.sampled.tolist()):
            row = tokens.index(NO_TOKEN)
            none_allowed = self.logits[row].isneginf().all()
            self.sampled[row] = NONE_ALLOWED_TOKEN if none_allowed else NAN_TOKEN
        return tokens
