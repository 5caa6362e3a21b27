"""A step's layout, copied into buffers that a captured graph can go on reading."""

import torch

from atom_plugin.contract import Batch, Limits
from atom_plugin.kernels import interface


class DevicePlan:
    def __init__(self, limits: Limits, device: torch.device) -> None:
        self.limits = limits
        self.sequences = self.max_query_len = 0
        self.query_start = torch.zeros(limits.sequences + 1, dtype=torch.int32, device=device)
        self.seq_lens = self.query_start.new_zeros(limits.sequences)
        self.positions = torch.zeros(limits.tokens, dtype=torch.int64, device=device)
        self.slots = torch.full_like(self.positions, -1)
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
        self.positions.masked_fill_(self.slots < 0, 0)  # AITER rotates the padding too
        self.sequences, self.max_query_len = sequences, batch.max_query_len

    @property
    def layout(self) -> tuple[tuple, int]:
        """What a kernel needs to find a token's sequence."""
        table = self.block_table
        return (self.query_start, self.seq_lens, table, table.stride(0)), self.sequences

    @staticmethod
    def of(plan: interface.Plan) -> "DevicePlan":
        """The plan that an op was handed, about to be read by a kernel."""
        if not isinstance(plan, DevicePlan):
            raise TypeError("the plan belongs to another back end")
        if plan.slots.is_cuda and torch.cuda.is_current_stream_capturing():
            plan._captured = True
        return plan
