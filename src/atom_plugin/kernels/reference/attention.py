"""The `reference` back end's ops that have a cache."""

from collections.abc import Iterator

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec, Batch, KVCache, Limits
from atom_plugin.kernels import interface
from atom_plugin.kernels.reference.plan import BatchPlan, batch_of
from atom_plugin.quantised import Element

_QUERY_CHUNK = 256  # bounds the score matrix of a long prefill


class _CacheWriter:
    def __init__(self, spec: AttentionSpec, sinks: Tensor | None = None) -> None:
        self._spec, self._sinks = spec, sinks

    def new_plan(self, limits: Limits) -> interface.Plan:
        return BatchPlan()

    def rotate_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        cos_sin: Tensor | None,
        cache: KVCache,
        plan: interface.Plan,
    ) -> None:
        batch, spec = batch_of(plan), self._spec
        live = (batch.slots >= 0).nonzero()[:, 0]
        q, k = (x.unflatten(1, (-1, spec.head_dim)) for x in (q, k))
        k = k[live]
        if cos_sin is not None:
            angles, start = cos_sin[batch.positions[live], None], spec.latent or 0
            q[live], k = rotate(q[live], angles, start), rotate(k, angles, start)
        slots, block_size = batch.slots[live], cache.keys.shape[2]
        place = slots // block_size, slice(None), slots % block_size
        cache.keys[place] = self._stored(k, spec.cache_scales[0])
        if v is not None:
            v = v.unflatten(1, (-1, spec.head_dim))[live]
            cache.values[place] = self._stored(v, spec.cache_scales[1])

    def _stored(self, x: Tensor, scale: float) -> Tensor:
        if not self._spec.fp8:
            return x
        return Element.FP8.nearest(x.float() / scale).to(torch.float8_e4m3fn).view(torch.uint8)

    def _read(self, cache: KVCache, blocks: Tensor, positions: Tensor) -> Iterator[Tensor]:
        """Keys and values, in fp32."""
        size, scales = cache.keys.shape[2], self._spec.cache_scales
        for pages, scale in zip((cache.keys, cache.values), scales, strict=True):
            x = pages[blocks[positions // size], :, positions % size]
            yield x.view(torch.float8_e4m3fn).float() * scale if self._spec.fp8 else x.float()


class Attention(_CacheWriter):
    def run(
        self,
        out: Tensor,
        q: Tensor,
        cache: KVCache,
        plan: interface.Plan,
        selected: Tensor | None = None,
    ) -> None:
        for rows, position, blocks in _chunks(batch_of(plan)):
            own = None if selected is None else selected[rows]
            out[rows] = self._attend(q[rows], position, cache, blocks, own)

    def _attend(
        self, q: Tensor, position: int, cache: KVCache, blocks: Tensor, selected: Tensor | None
    ) -> Tensor:
        spec = self._spec
        sliding_window = spec.sliding_window or position + len(q)
        keys_at = torch.arange(
            max(0, position - sliding_window + 1), position + len(q), device=q.device
        )
        k, v = self._read(cache, blocks, keys_at)
        distance = keys_at[-len(q) :, None] - keys_at
        hidden = (distance < 0) | (distance >= sliding_window)
        if selected is not None:
            hidden |= ~torch.stack([torch.isin(keys_at, each) for each in selected])
        q = q.float().unflatten(1, (spec.kv_heads, -1, spec.head_dim))
        scores = soft_capped(torch.einsum("qhgd,khd->hgqk", q, k) * spec.scale, spec.soft_cap)
        scores.masked_fill_(hidden, -torch.inf)
        if self._sinks is not None:
            sinks = self._sinks.view(spec.kv_heads, -1, 1, 1).expand(-1, -1, len(q), 1)
            scores = torch.cat([scores, sinks], dim=-1)
        return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., : len(v)], v).flatten(1)


class Indexer(_CacheWriter):
    def select(
        self, selected: Tensor, q: Tensor, weights: Tensor, cache: KVCache, plan: interface.Plan
    ) -> None:
        for rows, position, blocks in _chunks(batch_of(plan)):
            keys_at = torch.arange(position + rows.stop - rows.start, device=q.device)
            keys = next(self._read(cache, blocks, keys_at))[:, 0]
            selected[rows] = -1
            for seen, token in enumerate(range(rows.start, rows.stop), position + 1):
                heads = q[token].float().view(-1, self._spec.head_dim)
                scores = (weights[token, :, None] * (heads @ keys[:seen].T).relu()).sum(0)
                ranked = scores.masked_fill(scores.isnan(), -torch.inf).neg().argsort(stable=True)
                best = ranked[: self._spec.index_topk].sort().values
                selected[token, : len(best)] = best


def soft_capped(x: Tensor, cap: float | None) -> Tensor:
    return (x / cap).tanh() * cap if cap else x


def _chunks(batch: Batch) -> Iterator[tuple[slice, int, Tensor]]:
    """Some tokens of one sequence, the first one's position, and the sequence's blocks."""
    starts = batch.query_start.tolist()
    for sequence, length in enumerate(batch.seq_lens.tolist()):
        end = starts[sequence + 1]
        for first in range(starts[sequence], end, _QUERY_CHUNK):
            rows = slice(first, min(first + _QUERY_CHUNK, end))
            yield rows, length - (end - first), batch.block_table[sequence]


def rotate(x: Tensor, angles: Tensor, start: int) -> Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    end = start + angles.shape[-1]
    a, b = x[..., start:end].float().chunk(2, dim=-1)
    parts = x[..., :start], a * cos - b * sin, b * cos + a * sin, x[..., end:]
    return torch.cat(parts, -1).to(x.dtype)
