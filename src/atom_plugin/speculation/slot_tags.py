"""Which of a draft model's KV is there.

Each slot is tagged with a hash of the prefix that it was computed for. That tells what is missing
after a rejection, a pause, a preemption or a hit in the prefix cache. A wrong match would only
cost some drafts.
"""

from collections.abc import Sequence

import numpy as np

from atom_plugin.speculation.paging import NULL_BLOCK

Tables = Sequence[tuple[np.ndarray, int]]  # each with its block size


class SlotTags:
    def __init__(self, blocks: int, block_size: int, context: int) -> None:
        self._tags = np.zeros((blocks, block_size), dtype=np.int64)
        self._factors = np.random.default_rng(0).integers(2**63, size=context)

    def missing(self, tables: Tables, histories: Sequence[np.ndarray]) -> list[range]:
        """For each row, from its first position without the right KV. The last is always in it."""
        missing = []
        for row, history in enumerate(histories):
            length, hashes = len(history), self._prefix_hashes(history)
            is_wrong = np.arange(length) == length - 1
            for group, (table, block_size) in enumerate(tables):
                blocks = table[row, : -(-length // block_size)]
                differs = self._tags[blocks, :block_size].ravel()[:length] != hashes + group
                is_wrong |= differs & (blocks != NULL_BLOCK).repeat(block_size)[:length]
            missing.append(range(int(is_wrong.argmax()), length))
        return missing

    def write(self, tables: Tables, row: int, history: np.ndarray, first: int) -> None:
        """That row now has its KV from position `first` to the end of `history`."""
        hashes = self._prefix_hashes(history)
        for group, (table, block_size) in enumerate(tables):
            positions = np.arange(first, min(len(history), table.shape[1] * block_size))
            nth_block, offsets = np.divmod(positions, block_size)
            self._tags[table[row, nth_block], offsets] = hashes[positions] + group

    def _prefix_hashes(self, history: np.ndarray) -> np.ndarray:
        return np.cumsum((history + 1) * self._factors[: len(history)])
