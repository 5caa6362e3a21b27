"""As cases.py, for the ops that have a paged cache."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec, Batch, KVCache, Limits
from atom_plugin.kernels.interface import Backend, Indexer
from atom_plugin.kernels.verify.cases import Inputs

Sequences = Sequence[tuple[int, int]]  # of each: tokens already cached, and new tokens


@dataclass(frozen=True)
class Paging:
    """How a host lays out its KV memory and its indices."""

    block_size: int
    interleaved: bool  # a key lies beside its value; otherwise a token's heads lie together
    index_dtype: torch.dtype


VLLM_PAGING = Paging(16, interleaved=True, index_dtype=torch.int32)
SGLANG_PAGING = Paging(1, interleaved=False, index_dtype=torch.int64)


def attention(
    backend: Backend,
    spec: AttentionSpec,
    sequences: Sequences,
    paging: Paging = VLLM_PAGING,
    rotary_width: int | None = None,
    padding: int = 0,
    sinks: bool = False,
) -> list[Tensor]:
    """Rotates, caches and attends.

    All of a head but its latent is rotated unless `rotary_width` says otherwise; 0 rotates nothing.
    `padding` adds that many tokens and sequences, as a graph would.
    """
    make = Inputs(backend, spec.dtype)
    batch, blocks = paged_batch(sequences, paging, backend.device, padding)
    memory = make.normal(blocks, spec.kv_heads, paging.block_size, spec.cached_dim)
    cache = paged_cache(_stored(memory, spec), paging, spec)
    tokens, context = len(batch.slots), max(map(sum, sequences), default=0) + 1
    widths = [heads * spec.head_dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
    q, k, v = make.normal(tokens, sum(widths)).split(widths, dim=1)
    out = make.normal(tokens, spec.heads * spec.value_dim)
    width = spec.head_dim - (spec.latent or 0) if rotary_width is None else rotary_width
    angles = torch.randn(context, width // 2, generator=make.generator, dtype=torch.float32) * 3
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).to(backend.device) if width else None

    op = backend.attention(spec, make.normal(spec.heads, scale=4).float() if sinks else None)
    plan = op.new_plan(Limits(max(tokens, 1), max(len(batch.seq_lens), 1), context))
    plan.update(batch)
    op.rotate_and_cache(q, k, v if spec.latent is None else None, cos_sin, cache, plan)
    op.run(out, q, cache, plan, some_selection(batch, spec.index_topk))
    written = [x.view(torch.float8_e4m3fn) if spec.fp8 else x for x in (cache.keys, cache.values)]
    return [out[: tokens - padding], q[: tokens - padding], *written]


def some_selection(batch: Batch, index_topk: int | None) -> Tensor | None:
    if index_topk is None:
        return None
    selected = torch.full((len(batch.slots), index_topk), -1, dtype=torch.int32)
    generator = torch.Generator().manual_seed(0)
    for row, position in zip(selected, batch.positions.tolist(), strict=True):
        keys = torch.randperm(position + 1, generator=generator)[:index_topk].sort().values
        row[: len(keys)] = keys
    return selected.to(batch.slots.device)


def selection(
    op: Indexer,
    device: torch.device,
    spec: AttentionSpec,
    sequences: Sequences,
    paging: Paging = VLLM_PAGING,
    within: KVCache | None = None,
) -> Tensor:
    """On small integers, so that sums are exact in any order, and many are tied."""
    generator = torch.Generator().manual_seed(0)

    def integers(*shape: int, dtype: torch.dtype = spec.dtype) -> Tensor:
        return torch.randint(-1, 2, shape, generator=generator).to(device, dtype)

    history, step, cache = unwritten(spec, sequences, paging, device, within)
    context, tokens = max(map(sum, sequences), default=1), len(step.slots)
    plan = op.new_plan(Limits(len(history.slots), len(step.seq_lens), context))
    plan.update(history)
    keys = integers(len(history.slots), spec.head_dim)
    op.rotate_and_cache(keys.repeat(1, spec.heads), keys, None, None, cache, plan)
    plan.update(step)
    selected = torch.zeros(tokens, spec.index_topk or 0, dtype=torch.int32, device=device)
    q, weights = integers(tokens, spec.heads * spec.head_dim), integers(tokens, spec.heads).float()
    op.select(selected, q, weights, cache, plan)
    return selected[:-1]


def unwritten(
    spec: AttentionSpec,
    sequences: Sequences,
    paging: Paging,
    device: torch.device,
    within: KVCache | None = None,
) -> tuple[Batch, Batch, KVCache]:
    """A step of all the sequences' tokens, one of their new ones, and a cache that holds NaN.

    Each step has one token of padding. Given a cache to work `within`, they take its last blocks.
    """
    blocks = count_blocks(sequences, paging, padding=1)
    shape = blocks, spec.kv_heads, paging.block_size, spec.cached_dim
    cache = within or paged_cache(
        torch.empty(shape, dtype=spec.cache_dtype, device=device), paging, spec
    )
    for half in (cache.keys, cache.values):
        half[-blocks:] = 0x7F if spec.fp8 else torch.nan
    whole, first_block = [(0, sum(each)) for each in sequences], len(cache.keys) - blocks
    history, step = (
        paged_batch(each, paging, device, 1, first_block)[0] for each in (whole, sequences)
    )
    return history, step, cache


def _stored(memory: Tensor, spec: AttentionSpec) -> Tensor:
    if not spec.fp8:
        return memory
    codes = memory.to(torch.float8_e4m3fn).view(torch.uint8)
    return codes.masked_fill(codes == 0x80, 0)  # no GPU's op writes minus zero


def paged_cache(memory: Tensor, paging: Paging, spec: AttentionSpec) -> KVCache:
    """`memory` is [blocks, kv_heads, block_size, spec.cached_dim]."""
    if paging.interleaved or spec.latent is not None:
        return KVCache.within(memory, spec)
    halves = memory.chunk(2, dim=-1)
    keys, values = (half.transpose(1, 2).contiguous().transpose(1, 2) for half in halves)
    return KVCache(keys, values)


def count_blocks(sequences: Sequences, paging: Paging, padding: int = 0) -> int:
    """Every row of the block table is as wide as the longest needs, and one more."""
    width = max((-(-sum(each) // paging.block_size) for each in sequences), default=0) + 1
    return max(len(sequences) + padding, 1) * width


def paged_batch(
    sequences: Sequences,
    paging: Paging,
    device: torch.device,
    padding: int = 0,
    first_block: int = 0,
) -> tuple[Batch, int]:
    """A step over shuffled blocks, and how many blocks its cache needs."""
    size = paging.block_size
    sequences = [*sequences, *[(0, 0)] * padding]
    blocks = count_blocks(sequences, paging)
    shuffled = torch.randperm(blocks, generator=torch.Generator().manual_seed(0))
    shuffled = first_block + (shuffled - shuffled[0] - 1) % blocks  # so that the last one is used
    table = shuffled.view(max(len(sequences), 1), -1)[: len(sequences)]
    places = [(s, p) for s, (old, new) in enumerate(sequences) for p in range(old, old + new)]
    owners, positions = torch.tensor(places, dtype=torch.int64).view(-1, 2).unbind(1)
    slots = table[owners, positions // size] * size + positions % size

    def index(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=paging.index_dtype, device="cpu")

    query_start = index([0, *itertools.accumulate(new for _, new in sequences)])
    seq_lens = index([cached + new for cached, new in sequences])
    batch = Batch(
        query_start=query_start.to(device),
        seq_lens=seq_lens.to(device),
        positions=index(positions.tolist() + [0] * padding).to(device, torch.int64),
        block_table=table.to(device, torch.int32),
        slots=index(slots.tolist() + [-1] * padding).to(device, torch.int64),
        max_query_len=max((new for _, new in sequences), default=0),
        query_start_cpu=query_start,
        seq_lens_cpu=seq_lens,
    )
    return batch, blocks
