"""What each host gives our model: its cache, the batch that it captures on, and its padding.

These follow the hosts' graph runners, which tests/e2e/test_gpu_kernels.py runs themselves.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from atom_plugin.contract import Batch, KVCache

BLOCK = 16  # Block 0 belongs to no sequence, under either host.


def batch_of(lengths, new_tokens, table):
    """An eager step, in which sequence i reaches lengths[i] by new_tokens[i] tokens."""
    spans = zip(lengths, new_tokens, strict=True)
    positions = torch.cat([torch.arange(length - new, length) for length, new in spans])
    owners = torch.arange(len(lengths)).repeat_interleave(torch.tensor(new_tokens))
    slots = table[owners, positions // BLOCK].long() * BLOCK + positions % BLOCK
    query_start = torch.tensor([0, *new_tokens]).cumsum(0)
    return Batch(query_start, torch.tensor(lengths), positions, table, slots, max(new_tokens))


@dataclass(frozen=True)
class Vllm:
    width: int  # of the block table
    tokens: int = 1  # of each sequence in a graph: more in a verify step

    def cache(self, allocate, spec, blocks):
        return KVCache.within(allocate(blocks, spec.kv_heads, BLOCK, spec.cached_dim), spec)

    def start(self, update):
        pass

    def dummy(self, size):
        """Sequences with no history, whose tokens are written nowhere."""
        new = [self.tokens] * size
        batch = batch_of(new, new, torch.zeros(size, self.width, dtype=torch.int32))
        return replace(batch, slots=torch.full_like(batch.slots, -1))

    def padded(self, batch, size):
        """With empty sequences, and tokens that belong to none."""
        real, stale_position = len(batch.slots), self.width * BLOCK - 1  # left from some step
        after, after_tokens = (0, size - len(batch.seq_lens)), (0, size * self.tokens - real)
        return Batch(
            F.pad(batch.query_start, after, value=real),
            F.pad(batch.seq_lens, after),
            F.pad(batch.positions, after_tokens, value=stale_position),
            F.pad(batch.block_table, (0, 0, *after)),
            F.pad(batch.slots, after_tokens, value=-1),
            max_query_len=self.tokens,
        )


@dataclass(frozen=True)
class Sglang:
    """As our attention back end passes it on. The table is only as wide as the step needs."""

    width: int
    tokens: int = 1

    def cache(self, allocate, spec, blocks):
        def paged():
            return allocate(blocks, BLOCK, spec.kv_heads, spec.head_dim).transpose(1, 2)

        return KVCache(paged(), paged()) if spec.latent is None else KVCache.within(paged(), spec)

    def start(self, update):
        none = torch.zeros(0, dtype=torch.int64)
        update(Batch(none.new_zeros(1), none, none, none.view(0, self.width), none, 0))

    def dummy(self, size):
        """Sequences with no history, whose tokens are written to block 0."""
        new = [self.tokens] * size
        return batch_of(new, new, torch.zeros(size, 1, dtype=torch.int32))

    def padded(self, batch, size):
        """With sequences in block 0, which have no slots. A verify step adds to their length."""
        after = 0, size - len(batch.seq_lens)
        needed = -(-int(batch.seq_lens.max()) // BLOCK)
        return Batch(
            torch.arange(size + 1) * self.tokens,
            F.pad(batch.seq_lens, after, value=1 if self.tokens == 1 else 1 + self.tokens),
            F.pad(batch.positions, (0, size * self.tokens - len(batch.positions))),
            F.pad(batch.block_table[:, :needed], (0, 0, *after)),
            batch.slots,
            max_query_len=self.tokens,
        )
