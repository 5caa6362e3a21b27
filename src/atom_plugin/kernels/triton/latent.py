"""Latent attention and its indexer: which kernels a step launches, and on what grid."""

import math

import torch
from torch import Tensor
from triton import cdiv

from atom_plugin.contract import AttentionSpec, KVCache
from atom_plugin.kernels import interface
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.triton import latent_kernels as kernels
from atom_plugin.kernels.triton.attention import PROGRAMS_PER_UNIT, CacheWriter
from atom_plugin.kernels.triton.plan import DevicePlan
from atom_plugin.kernels.triton.tiles import dot_size, tiles_for

_LARGEST_LATENT = 512
_MOST_SCORES = 64 << 20  # tokens are taken in waves whose scores fit this, however long the chunk
_INDEX_KEYS = 32


class TritonLatentAttention(CacheWriter):
    def __init__(self, spec: AttentionSpec, gpu: Gpu) -> None:
        if spec.value_dim > _LARGEST_LATENT or spec.kv_heads > 1 or spec.sliding_window:
            raise interface.Unsupported(f"it takes one latent of up to {_LARGEST_LATENT}, whole")
        super().__init__(spec, gpu)

    def run(
        self,
        out: Tensor,
        q: Tensor,
        cache: KVCache,
        plan: interface.Plan,
        selected: Tensor | None = None,
    ) -> None:
        step, spec, tile = DevicePlan.of(plan), self._spec, tiles_for(self._gpu.arch).latent
        if step.sequences == 0 or q.shape[0] == 0:
            return
        grid, rest = (q.shape[0], cdiv(spec.heads, tile.rows)), spec.head_dim - spec.value_dim
        splits = self._splits(step, math.prod(grid)) if step.max_query_len == 1 else 1
        partials = self._partials(out, step.sequences, splits)
        kernels.attend_latent[(*grid, splits)](
            out,
            q,
            cache.keys,
            selected,
            *step.layout,
            out.stride(0),
            q.stride(0),
            0 if selected is None else selected.stride(0),
            cache.keys.stride()[:3],
            spec.scale * self._key_scale * math.log2(math.e),
            self._value_scale,
            **partials,
            HEADS=spec.heads,
            LATENT=spec.value_dim,
            REST=rest,
            TOP=spec.index_topk,
            BLOCK_SIZE=cache.keys.shape[2],
            ROWS=tile.rows,
            KEYS=tile.columns,
            LATENT_COLUMNS=dot_size(spec.value_dim),
            REST_COLUMNS=dot_size(rest),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        self._merge(out, partials, step, splits)


class TritonIndexer(CacheWriter):
    def select(
        self, selected: Tensor, q: Tensor, weights: Tensor, cache: KVCache, plan: interface.Plan
    ) -> None:
        step, spec, tokens = DevicePlan.of(plan), self._spec, q.shape[0]
        if step.sequences == 0 or tokens == 0:
            return
        # A graph replays this for every length, so it is sized by the longest that there can be.
        longest = min(step.limits.context, step.block_table.shape[1] * cache.keys.shape[2])
        longest += -longest % 16
        wave = min(tokens, max(1, _MOST_SCORES // longest))
        ranks = q.new_empty((wave, longest), dtype=torch.int32)
        splits = cdiv(self._gpu.compute_units * PROGRAMS_PER_UNIT, wave)
        for first in range(0, tokens, wave):
            count = min(wave, tokens - first)
            kernels.rank_keys[count, min(splits, cdiv(longest, _INDEX_KEYS))](
                ranks,
                q,
                weights,
                cache.keys,
                *step.layout,
                first,
                longest,
                q.stride(0),
                weights.stride(0),
                cache.keys.stride()[:3],
                HEADS=spec.heads,
                WIDTH=spec.head_dim,
                TOP=spec.index_topk,
                BLOCK_SIZE=cache.keys.shape[2],
                ROWS=dot_size(spec.heads),
                KEYS=_INDEX_KEYS,
                COLUMNS=self._columns,
                num_stages=1,
            )
            kernels.keep_best[(count,)](
                selected,
                ranks,
                *step.layout,
                first,
                selected.stride(0),
                longest,
                TOP=spec.index_topk,
                KEYS=min(1024, max(256, dot_size(spec.index_topk or 1))),
            )
