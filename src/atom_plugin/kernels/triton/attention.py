"""Paged flash attention: which kernels a step launches, and on what grid."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from atom_plugin.contract import LONGEST_DECODE, AttentionSpec, KVCache, Limits
from atom_plugin.kernels import interface
from atom_plugin.kernels.gpu import Gpu, KernelNames
from atom_plugin.kernels.triton import attention_kernels as kernels
from atom_plugin.kernels.triton.plan import DevicePlan
from atom_plugin.kernels.triton.tiles import PROGRAMS_PER_UNIT, dot_size, tiles_for

_LARGEST_HEAD = 256
_MOST_SPLITS = 64
_MERGED_COLUMNS = 128
_FEWEST_KEYS_PER_SPLIT = 128


def count_splits(wanted: int, longest: int) -> int:
    return max(1, min(wanted, cdiv(longest, _FEWEST_KEYS_PER_SPLIT), _MOST_SPLITS))


class CacheWriter:
    multiplies_in_fp8 = False

    def __init__(
        self, spec: AttentionSpec, gpu: Gpu, pack: int | None = None, fp8_nan: int = 0x7F
    ) -> None:
        """`fp8_nan` is the byte that the cache's reader takes for NaN."""
        self._spec, self._gpu, self._pack, self._fp8_nan = spec, gpu, pack, fp8_nan
        self._columns = dot_size(spec.head_dim)
        self._key_scale, self._value_scale = spec.cache_scales if spec.fp8 else (1.0, 1.0)

    def new_plan(self, limits: Limits) -> interface.Plan:
        return DevicePlan(limits, self._gpu.device)

    def kernels(self, cache: KVCache) -> KernelNames:
        return KernelNames("triton", "triton")

    def rotate_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        cos_sin: Tensor | None,
        cache: KVCache,
        plan: interface.Plan,
    ) -> None:
        step, spec, tokens = DevicePlan.of(plan), self._spec, k.shape[0]
        if tokens > step.limits.tokens:
            raise ValueError(f"{tokens} tokens exceed {step.limits}")
        rows = max(1, 2048 // self._columns)
        half = 0 if cos_sin is None else cos_sin.shape[1] // 2
        kv_programs = cdiv(tokens * spec.kv_heads, rows)
        q_programs = cdiv(tokens * spec.heads, rows) if half else 0
        kernels.rotate_and_cache[(kv_programs + q_programs,)](
            q,
            k,
            v,
            cos_sin,
            cache.keys,
            cache.values,
            step.positions,
            step.slots,
            tokens,
            kv_programs,
            q.stride(0),
            k.stride(0),
            0 if v is None else v.stride(0),
            cache.keys.stride()[:3],
            cache.values.stride()[:3],
            *spec.cache_scales,
            LATENT=spec.latent or 0,
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads,
            HEAD_DIM=spec.head_dim,
            BLOCK_SIZE=cache.keys.shape[2],
            PACK=self._pack,
            FP8_NAN=self._fp8_nan,
            HALF=half,
            HALF_COLUMNS=next_power_of_2(max(half, 1)),
            ROWS=rows,
            COLUMNS=self._columns,
        )

    def _splits(self, step: DevicePlan, programs: int) -> int:
        """Depends on no sequence's length, since a graph replays it for all of them."""
        spec, context = self._spec, step.limits.context
        longest = min(context, spec.sliding_window or context, spec.index_topk or context)
        return count_splits(self._gpu.compute_units * PROGRAMS_PER_UNIT // programs, longest)


class TritonAttention(CacheWriter):
    def __init__(
        self, spec: AttentionSpec, gpu: Gpu, pack: int | None = None, sinks: Tensor | None = None
    ) -> None:
        """`pack` asks for AITER's shuffled cache: no window, and heads that are a power of two."""
        if spec.head_dim > _LARGEST_HEAD:
            raise interface.Unsupported(f"heads of {spec.head_dim} exceed {_LARGEST_HEAD} features")
        if spec.latent is not None or spec.index_topk:
            raise interface.Unsupported(
                "only latent attention is sparse, and it has no sinks or soft cap"
            )
        super().__init__(spec, gpu, pack)
        self._sinks = None if sinks is None else sinks.to(gpu.device) * math.log2(math.e)
        self._group = spec.heads // spec.kv_heads
        tiles, wider = tiles_for(gpu.arch), max(128, self._columns) * spec.dtype.itemsize // 256
        self._prefill, self._decode = tiles.prefill.narrowed(wider), tiles.decode.narrowed(wider)
        if spec.fp8:  # decoding it takes registers
            self._prefill = tiles.fp8_prefill.narrowed(wider)
        self._decode = replace(self._decode, rows=max(self._decode.rows, dot_size(self._group)))
        # One tile for any number of drafts, so that the self-check has run the binary that serves.
        verify = tiles.verify.narrowed(wider)
        self._verify = replace(
            verify, rows=min(verify.rows, dot_size(LONGEST_DECODE * self._group))
        )

    def workspace_bytes(self, limits: Limits) -> int:
        rows = max(self._group, self._verify.rows)
        parts = self._gpu.compute_units * PROGRAMS_PER_UNIT * rows
        return 4 * parts * (self._spec.head_dim + 1)

    def run(
        self,
        out: Tensor,
        q: Tensor,
        cache: KVCache,
        plan: interface.Plan,
        selected: Tensor | None = None,
    ) -> None:
        step, spec = DevicePlan.of(plan), self._spec
        if step.sequences == 0 or q.shape[0] == 0:
            return
        shared = {
            "out": out,
            "q": q,
            "keys": cache.keys,
            "values": cache.values,
            "sinks": self._sinks,
            "query_start": step.query_start,
            "seq_lens": step.seq_lens,
            "block_table": step.block_table,
            "decode_width": step.decode_width,
            "out_stride": out.stride(0),
            "q_stride": q.stride(0),
            "table_stride": step.block_table.stride(0),
            "key_strides": cache.keys.stride()[:3],
            "value_strides": cache.values.stride()[:3],
            "scale": spec.scale * self._key_scale * math.log2(math.e),
            "value_scale": self._value_scale,
            "GROUP": self._group,
            "HEAD_DIM": spec.head_dim,
            "BLOCK_SIZE": cache.keys.shape[2],
            "PACK": self._pack,
            "WINDOW": spec.sliding_window,
            "SOFT_CAP": spec.soft_cap * math.log2(math.e) if spec.soft_cap else None,
            "COLUMNS": self._columns,
        }
        if step.max_query_len > step.decode_width:
            tile = self._prefill
            kernels.prefill[q.shape[0] * self._group // tile.rows + step.sequences, spec.kv_heads](
                **shared,
                sequences=step.sequences,
                ROWS=tile.rows,
                KEYS=tile.columns,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
        self._run_decode(out, step, shared)

    def _run_decode(self, out: Tensor, step: DevicePlan, shared: dict[str, Any]) -> None:
        spec, width = self._spec, step.decode_width
        tile = self._verify if width > 1 else self._decode
        tiles = step.sequences * cdiv(width * self._group, tile.rows)
        splits = self._splits(step, tiles * spec.kv_heads)
        partials = self._partials(out, step.sequences * width, splits)
        kernels.decode[tiles, spec.kv_heads, splits](
            **shared,
            **partials,
            DRAFTS=width > 1,
            ROWS=tile.rows,
            KEYS=tile.columns,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        self._merge(out, partials, step, splits)

    def _partials(self, out: Tensor, rows: int, splits: int) -> dict[str, Tensor | None]:
        """Sized by the grid alone, so a graph takes them from its own pool."""
        if splits == 1:
            return {"partials": None, "log_masses": None}
        parts = rows * self._spec.heads * splits
        partials = out.new_empty((parts, self._spec.value_dim), dtype=torch.float32)
        return {"partials": partials, "log_masses": partials.new_empty(parts)}

    def _merge(self, out: Tensor, partials: dict, step: DevicePlan, splits: int) -> None:
        if splits > 1:
            columns = min(_MERGED_COLUMNS, dot_size(self._spec.value_dim))
            tokens = step.sequences * step.decode_width
            kernels.merge[tokens, self._spec.heads, cdiv(self._spec.value_dim, columns)](
                out,
                *partials.values(),
                step.query_start,
                step.decode_width,
                splits,
                out.stride(0),
                HEAD_DIM=self._spec.value_dim,
                MOST_SPLITS=_MOST_SPLITS,
                COLUMNS=columns,
            )
