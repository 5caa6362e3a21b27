"""Latent attention in its expanded form, for prefill.

Cached latents are expanded to each head's key and value, and flash attention shares each tile of
them among many tokens. At most as many keys are expanded at once as a step can have tokens, so a
longer context is taken in pieces, whose results are merged.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv

from atom_plugin.contract import AttentionSpec, ExpandedHead, KVCache, Limits
from atom_plugin.kernels import interface
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.triton import expanded_kernels as kernels
from atom_plugin.kernels.triton.attention import CacheWriter
from atom_plugin.kernels.triton.plan import DevicePlan, Prefill, rows_between
from atom_plugin.kernels.triton.tiles import dot_size, tiles_for

_LARGEST_HEAD = 256
_GATHERED_KEYS = 8
# With 32, Hopper's matrix instructions go wrong, as in https://github.com/triton-lang/triton/issues/11366
_FEWEST_VALUE_COLUMNS = 64


@dataclass(frozen=True)
class Wave:
    """One launch of flash attention: neighbouring prefills whole, or a piece of one's keys."""

    first_sequence: int
    first_key: int  # a position, in each sequence
    query_start: Tensor  # int32 [sequences + 1]
    key_start: Tensor
    keys: int
    most_queries: int
    most_keys: int
    causal: bool  # its last key is its last token's
    is_partial: bool


@dataclass(frozen=True)
class _Run:
    rows: slice
    waves: list[Wave]


class ExpandedAttention(CacheWriter):
    def __init__(self, spec: AttentionSpec, gpu: Gpu) -> None:
        super().__init__(spec, gpu)
        self._head = spec.expanded if max(spec.expanded or [0]) <= _LARGEST_HEAD else None

    def workspace_bytes(self, limits: Limits) -> int:
        if self._head is None:
            return 0
        spec, (key_dim, value_dim) = self._spec, self._head
        expanded = spec.heads * (2 * key_dim + value_dim) + spec.value_dim  # q, k, v and latents
        per_token = expanded * spec.dtype.itemsize
        pieces = cdiv(min(limits.context, spec.index_topk or limits.context), limits.tokens)
        if pieces > 1:  # two sums in fp32, and some log masses
            per_token += 4 * spec.heads * (2 * value_dim + 8)
        return limits.tokens * per_token + 16 * (limits.sequences + pieces)  # and the offsets

    def run_expanded(
        self,
        out: Tensor,
        q_nope: Tensor,
        q_rope: Tensor,
        weights: interface.UpProjections,
        cache: KVCache,
        plan: interface.Plan,
    ) -> list[interface.TokenRun]:
        step = DevicePlan.of(plan)
        if self._head is None or not step.prefills:
            return [interface.TokenRun(slice(0, len(out)), plan)]
        head = self._head
        prefills = [prefill for prefill in step.prefills if self._pays(prefill, head)]
        # Every layer takes the same runs, whose offsets are uploaded once.
        runs = step.memo(tuple(prefills), lambda: list(_runs(prefills, step)))
        for run in runs:
            q = torch.cat([q_nope[run.rows], q_rope[run.rows]], dim=2)
            self._attend(
                out[run.rows].unflatten(1, (-1, head.value_dim)), q, weights, cache, step, run
            )
            del q  # before the next run's is made
        rest = rows_between(prefills, len(out))
        return [interface.TokenRun(rows, step.from_token(rows.start)) for rows in rest]

    def _pays(self, prefill: Prefill, head: ExpandedHead) -> bool:
        """By arithmetic. Its own keys cost as much to expand as its queries would to absorb."""
        spec, cached = self._spec, prefill.length - prefill.tokens
        if prefill.length > (spec.index_topk or prefill.length):
            return False  # its tokens do not share their keys
        expanding = cached * spec.value_dim * (sum(head) - (spec.head_dim - spec.value_dim))
        pairs = prefill.tokens * (cached + prefill.tokens // 2)
        return pairs * (spec.head_dim + spec.value_dim - sum(head)) >= expanding

    def _attend(
        self,
        out: Tensor,
        q: Tensor,
        weights: interface.UpProjections,
        cache: KVCache,
        step: DevicePlan,
        run: _Run,
    ) -> None:
        def attend(wave: Wave) -> Tensor | None:
            return self._flash_attention(out, q, *self._expand(weights, cache, step, wave), wave)

        log_mass = attend(run.waves[0])
        if log_mass is None:
            return
        total = out.to(torch.float32, copy=True)
        for wave in run.waves[1:]:
            piece_mass = attend(wave)
            assert piece_mass is not None
            log_mass = torch.logaddexp(log_mass, piece_mass)
            total.lerp_(out.float(), (piece_mass - log_mass).exp_().T[..., None])
        out.copy_(total)

    def _expand(
        self, weights: interface.UpProjections, cache: KVCache, step: DevicePlan, wave: Wave
    ) -> tuple[Tensor, Tensor]:
        """Keys and values, each [keys, heads, features]."""
        spec, (heads, latent, nope) = self._spec, weights.w_uk.shape
        rope = spec.head_dim - latent
        latents = weights.w_uk.new_empty((wave.keys, latent))
        k = latents.new_empty((wave.keys, heads, nope + rope))
        kernels.gather_latents[cdiv(wave.most_keys, _GATHERED_KEYS), len(wave.key_start) - 1](
            latents,
            k,
            cache.keys,
            wave.key_start,
            step.block_table,
            wave.first_sequence,
            wave.first_key,
            step.block_table.stride(0),
            cache.keys.stride()[:3],
            self._key_scale,
            HEADS=heads,
            LATENT=latent,
            NOPE=nope,
            ROPE=rope,
            BLOCK_SIZE=cache.keys.shape[2],
            KEYS=_GATHERED_KEYS,
            LATENT_COLUMNS=dot_size(latent),
            ROPE_COLUMNS=dot_size(rope),
        )
        torch.bmm(latents.expand(heads, -1, -1), weights.w_uk, out=k[..., :nope].transpose(0, 1))
        return k, (latents @ weights.w_uv.flatten(0, 1).T).unflatten(1, (heads, -1))

    def _flash_attention(
        self, out: Tensor, q: Tensor, k: Tensor, v: Tensor, wave: Wave
    ) -> Tensor | None:
        """Of a partial wave it returns the log of each softmax's mass, as [heads, tokens]."""
        (tokens, heads, key_dim), value_dim = q.shape, v.shape[2]
        front = 1 << (key_dim.bit_length() - 1)  # keys are multiplied in two powers of 2
        wider = max(128, dot_size(value_dim)) * q.dtype.itemsize // 256
        tile = tiles_for(self._gpu.arch).expanded.narrowed(wider)
        log_masses = q.new_empty((heads, tokens), dtype=torch.float32) if wave.is_partial else None
        kernels.attend_expanded[cdiv(wave.most_queries, tile.rows), heads, len(wave.key_start) - 1](
            out,
            log_masses,
            q,
            k,
            v,
            wave.query_start,
            wave.key_start,
            tokens,
            out.stride(0),
            self._spec.scale * math.log2(math.e),
            CAUSAL=wave.causal,
            HEADS=heads,
            FRONT=front,
            BACK=key_dim - front,
            VALUE_DIM=value_dim,
            ROWS=tile.rows,
            KEYS=tile.columns,
            FRONT_COLUMNS=dot_size(front),
            BACK_COLUMNS=dot_size(key_dim - front),
            VALUE_COLUMNS=max(_FEWEST_VALUE_COLUMNS, dot_size(value_dim)),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return log_masses


def _runs(prefills: Sequence[Prefill], step: DevicePlan) -> Iterator[_Run]:
    most_keys = step.limits.tokens
    for group in _neighbours(prefills, most_keys):
        rows, length = slice(group[0].rows.start, group[-1].rows.stop), group[0].length
        if length <= most_keys:
            yield _Run(rows, [_wave(group, 0, [each.length for each in group], step)])
            continue
        # Cut from the end, so that only one piece holds keys that some token must not see.
        ends = range(length, 0, -most_keys)
        pieces = [range(max(0, end - most_keys), end) for end in ends]
        yield _Run(rows, [_wave(group, piece.start, [len(piece)], step) for piece in pieces])


def _neighbours(prefills: Sequence[Prefill], most_keys: int) -> list[list[Prefill]]:
    """Groups of consecutive sequences whose keys fit together. A longer one is alone."""
    groups: list[list[Prefill]] = []
    room = 0
    for prefill in prefills:
        if prefill.length > room or prefill.sequence != groups[-1][-1].sequence + 1:
            groups.append([])
            room = most_keys
        groups[-1].append(prefill)
        room -= prefill.length
    return groups


def _wave(group: Sequence[Prefill], first_key: int, keys: list[int], step: DevicePlan) -> Wave:
    queries = [prefill.tokens for prefill in group]
    query_start, key_start = (step.upload([0, *itertools.accumulate(n)]) for n in (queries, keys))
    return Wave(
        first_sequence=group[0].sequence,
        first_key=first_key,
        query_start=query_start,
        key_start=key_start,
        keys=sum(keys),
        most_queries=max(queries),
        most_keys=max(keys),
        causal=first_key + keys[0] == group[0].length,
        is_partial=keys[0] < group[0].length,
    )
