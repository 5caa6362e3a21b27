"""A step's layout, copied into buffers that a captured graph can go on reading."""

import copy
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from atom_plugin.contract import LONGEST_DECODE, Batch, Limits
from atom_plugin.kernels import interface

T = TypeVar("T")


class Prefill(NamedTuple):
    """A sequence with many tokens in the step, as the host knows it."""

    sequence: int
    first_token: int
    tokens: int
    length: int  # these tokens included

    @property
    def rows(self) -> slice:
        return slice(self.first_token, self.first_token + self.tokens)


class DevicePlan:
    def __init__(self, limits: Limits, device: torch.device) -> None:
        self.limits = limits
        self.sequences = self.max_query_len = 0
        self.decode_width = 1  # a sequence of up to this many tokens is a decode, with its drafts
        self.first_token = 0  # the step's index of the first row that an op is given
        # A step that a graph may replay has no prefills, and the longest context that there can be.
        self.prefills: list[Prefill] = []
        self.longest = limits.context
        self._spans: list[Prefill] = []
        self._memos: dict[Hashable, Any] = {}
        self.query_start = torch.zeros(limits.sequences + 1, dtype=torch.int32, device=device)
        self.seq_lens = self.query_start.new_zeros(limits.sequences)
        self._counting = torch.arange(limits.sequences + 1, dtype=torch.int32, device=device)
        self.positions = torch.zeros(limits.tokens, dtype=torch.int64, device=device)
        self.slots = torch.full_like(self.positions, -1)
        self.key_counts = self.query_start.new_zeros(limits.tokens)  # of each token; padding has 0
        # Its width depends on the host's block size, which only the first batch tells.
        # The spare row is for AITER, which reads a few entries past a sequence's last.
        self.block_table = self.query_start.new_zeros(limits.sequences + 1, 0)
        self._captured = False

    def update(self, batch: Batch) -> None:
        sequences, tokens = batch.seq_lens.shape[0], batch.slots.shape[0]
        if sequences > self.limits.sequences or tokens > self.limits.tokens:
            raise ValueError(f"{sequences} sequences of {tokens} tokens exceed {self.limits}")
        width = batch.block_table.shape[1]
        if width > self.block_table.shape[1]:
            if self._captured:
                raise ValueError(f"a block table of {width} is wider than the captured graphs'")
            # A multiple of 16, or Triton would compile again for the new stride.
            shape = len(self.block_table), width + -width % 16
            self.block_table = self.block_table.new_zeros(shape)
        self.query_start[: sequences + 1].copy_(batch.query_start, non_blocking=True)
        self.seq_lens[:sequences].copy_(batch.seq_lens, non_blocking=True)
        self.block_table[:sequences, :width].copy_(batch.block_table[:sequences], non_blocking=True)
        self.positions[:tokens].copy_(batch.positions[:tokens], non_blocking=True)
        self.slots[:tokens].copy_(batch.slots, non_blocking=True)
        # A graph that was captured for a larger step finds only padding past this one.
        self.query_start[sequences + 1 :] = self.query_start[sequences]
        self.seq_lens[sequences:].zero_()
        self.slots[tokens:].fill_(-1)
        padding = self.slots < 0
        self.positions.masked_fill_(padding, 0)  # AITER rotates the padding too
        torch.add(self.positions, 1, out=self.key_counts).masked_fill_(padding, 0)
        self.sequences, self.max_query_len = sequences, batch.max_query_len
        self._spans = _spans(batch)
        self.prefills = [span for span in self._spans if span.tokens > LONGEST_DECODE]
        counts = [span.tokens for span in self._spans] or [batch.max_query_len]
        self.decode_width = max((n for n in counts if 0 < n <= LONGEST_DECODE), default=1)
        self.longest = self.longest_among(slice(0, tokens))
        self._memos = {}

    def longest_among(self, rows: slice) -> int:
        """At least the length of any sequence that starts among these tokens."""
        if not self._spans:
            return self.limits.context
        among = (span for span in self._spans if rows.start <= span.first_token < rows.stop)
        return max((span.length for span in among), default=1)

    def from_token(self, token: int) -> "DevicePlan":
        """For an op whose rows start that many tokens later. Only latent attention can take it."""
        if token == 0:
            return self
        part = copy.copy(self)
        part.first_token += token
        return part

    def memo(self, key: Hashable, make: Callable[[], T]) -> T:
        """What the layers of a step share. A replay would not make it again, so not for a graph."""
        if key not in self._memos:
            self._memos[key] = make()
        return self._memos[key]

    def upload(self, values: list[int]) -> Tensor:
        """As int32, without waiting for the device."""
        pinned = torch.tensor(
            values, dtype=torch.int32, device="cpu", pin_memory=self.slots.is_cuda
        )
        return pinned.to(self.slots.device, non_blocking=True)

    @property
    def layout(self) -> tuple[tuple, int, int]:
        """What a kernel needs to find a token's keys."""
        tables = self.query_start, self.key_counts, self.block_table, self.block_table.stride(0)
        return tables, self.sequences, self.first_token

    @property
    def last_tokens_layout(self) -> tuple[tuple, int, int]:
        """The `layout` of a step that has only each sequence's last token."""
        tables = self._counting, self.seq_lens, self.block_table, self.block_table.stride(0)
        return tables, self.sequences, 0

    @staticmethod
    def of(plan: interface.Plan) -> "DevicePlan":
        """The plan that an op was handed, about to be read by a kernel."""
        if not isinstance(plan, DevicePlan):
            raise TypeError("the plan belongs to another back end")
        if plan.slots.is_cuda and torch.cuda.is_current_stream_capturing():
            plan._captured = True
        return plan


def rows_between(prefills: Sequence[Prefill], tokens: int) -> list[slice]:
    """The runs of a step's tokens that belong to none of these."""
    starts = [0, *(prefill.rows.stop for prefill in prefills)]
    stops = [*(prefill.rows.start for prefill in prefills), tokens]
    return [slice(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]


def _spans(batch: Batch) -> list[Prefill]:
    """Every sequence that has tokens, unless a graph may replay the step."""
    starts, lengths = batch.query_start_cpu, batch.seq_lens_cpu
    if batch.max_query_len <= LONGEST_DECODE or starts is None or lengths is None:
        return []
    spans = zip(itertools.pairwise(starts.tolist()), lengths.tolist(), strict=False)
    return [
        Prefill(sequence, start, stop - start, length)
        for sequence, ((start, stop), length) in enumerate(spans)
        if start < stop
    ]
