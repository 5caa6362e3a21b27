"""Lays out a drafter's own steps in the target's KV blocks."""

import numpy as np
import torch
from torch import Tensor

from atom_plugin.contract import Batch
from atom_plugin.kernels.interface import Plan
from atom_plugin.layers.state import State
from atom_plugin.speculation.drafter import Chains

NULL_BLOCK = 0  # Both hosts point there for KV that they have not allocated, or have let go.


class BlockTables:
    """Some rows of each plan's block table, kept while the plans are rewritten."""

    def __init__(self, state: State, chains: Chains) -> None:
        block_sizes: dict[Plan, int] = {}
        for each in state.values():
            cache, plan = each.binding
            block_sizes[plan] = cache.keys.shape[2]
        rows, self._context = chains.table_rows, chains.context
        self._groups = [(plan, plan.block_table[rows], size) for plan, size in block_sizes.items()]

    def in_host_memory(self) -> list[tuple[np.ndarray, int]]:
        """Each table, with its block size."""
        return [(table.cpu().numpy(), block_size) for _, table, block_size in self._groups]

    def plan_decode(self, positions: Tensor) -> None:
        """One token for every row. Nothing is read back from the device."""
        offsets = torch.arange(len(positions) + 1, device=positions.device)
        self._plan(slice(None), offsets, offsets[:-1], positions, max_query_len=1)

    def plan_runs(self, runs: list[tuple[int, range]]) -> None:
        """Each is a row, and the positions that it runs."""
        device = self._groups[0][1].device
        counts = torch.tensor([len(positions) for _, positions in runs], device="cpu")
        starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        positions = torch.cat([torch.arange(run.start, run.stop, device=device) for _, run in runs])
        owners = torch.repeat_interleave(counts).to(device)
        self._plan(
            [row for row, _ in runs], starts.to(device), owners, positions, int(counts.max())
        )

    def _plan(
        self,
        rows: slice | list[int],
        query_start: Tensor,
        owners: Tensor,
        positions: Tensor,
        max_query_len: int,
    ) -> None:
        for plan, table, block_size in self._groups:
            table = table[rows]
            # A draft past the end of the context is never used, and writes nothing.
            inside = positions.clamp(max=min(self._context, table.shape[1] * block_size) - 1)
            blocks = table[owners, inside // block_size].long()
            unwritten = (blocks == NULL_BLOCK) | (inside != positions)
            slots = (blocks * block_size + inside % block_size).masked_fill_(unwritten, -1)
            seq_lens = inside[query_start[1:] - 1] + 1
            plan.update(Batch(query_start, seq_lens, inside, table, slots, max_query_len))
