"""AITER's attention. Which kernels serve a layer depends on the cache that the host gives it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from atom_plugin.contract import AttentionSpec, KVCache, Limits
from atom_plugin.kernels import interface
from atom_plugin.kernels.aiter import calls, layout, staging_kernels
from atom_plugin.kernels.aiter.calls import attention as attention_calls
from atom_plugin.kernels.gpu import Gpu, KernelNames
from atom_plugin.kernels.triton.attention import CacheWriter, TritonAttention
from atom_plugin.kernels.triton.plan import DevicePlan

# The assembly's multi-token kernel, in every release. It is silently wrong for more tokens.
_MOST_VERIFIED_TOKENS = 4
_LARGEST_VERIFIED_GROUP = 8


class AiterAttention:
    multiplies_in_fp8 = False

    def __init__(self, spec: AttentionSpec, gpu: Gpu, sinks: Tensor | None) -> None:
        self._spec, self._gpu, self._fp8 = spec, gpu, layout.HardwareFp8.of(gpu.arch)
        self._k_descale, self._v_descale = (
            self._fp8.scale(scale, gpu.device) if spec.fp8 else None for scale in spec.cache_scales
        )
        self._largest_span = layout.largest_span()
        # The assembly does not split the keys, so a smaller batch would leave the GPU idle.
        self._crowd = 2 * gpu.compute_units // spec.heads + 1
        verifies = spec.heads <= _LARGEST_VERIFIED_GROUP * spec.kv_heads
        self._most_tokens = _MOST_VERIFIED_TOKENS if verifies else 1
        self._unified_takes_spec = _unified_takes(spec)
        self._unified = attention_calls.UNIFIED_ATTENTION.find()
        self._rotate = attention_calls.ROTATE_AND_CACHE.find()
        self._assembly = _find_assembly(spec, gpu) if sinks is None and not spec.fp8 else None
        self._sinks = None if sinks is None else sinks.to(gpu.device)
        self._ours = TritonAttention(spec, gpu, sinks=sinks)
        self._ours_shuffled = TritonAttention(spec, gpu, layout.PACK)
        self._unified_writer = CacheWriter(spec, gpu, fp8_nan=self._fp8.nan)

    def new_plan(self, limits: Limits) -> interface.Plan:
        return DevicePlan(limits, self._gpu.device)

    def kernels(self, cache: KVCache) -> KernelNames:
        if self._shuffled(cache):
            return KernelNames(
                "triton", f"aiter pa_fwd_asm from {self._crowd} sequences, else triton"
            )
        name = "aiter unified_attention" if self._fits_unified(cache) else "triton"
        return KernelNames(name, name)

    def workspace_bytes(self, limits: Limits) -> int:
        # `unified_attention` cuts a small step's keys into segments, up to 64 for a compute unit.
        rows = 64 * self._gpu.compute_units * max(16, self._spec.heads // self._spec.kv_heads)
        partials = 4 * rows * (next_power_of_2(self._spec.head_dim) + 2)
        return max(partials, self._ours.workspace_bytes(limits))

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
        if shuffled := self._shuffled(cache):
            return self._ours_shuffled.rotate_and_cache(q, k, v, cos_sin, shuffled, plan)
        unified = self._fits_unified(cache)
        # AITER turns whole heads, and its newer releases refuse an fp16 or fp32 cache.
        covered = unified and spec.cache_dtype == torch.bfloat16 and spec.head_dim.bit_count() == 1
        if (
            v is None
            or cos_sin is None
            or cos_sin.shape[1] != spec.head_dim
            or not covered
            or tokens == 0
        ):
            writer = self._unified_writer if unified else self._ours
            return writer.rotate_and_cache(q, k, v, cos_sin, cache, plan)
        cos, sin = cos_sin.chunk(2, dim=1)
        q = self._heads(q)
        self._rotate(
            q=q,
            k=self._heads(k),
            v=self._heads(v),
            key_cache=cache.keys.transpose(1, 2),
            value_cache=cache.values.transpose(1, 2),
            slot_mapping=step.slots[:tokens],
            pos=step.positions[:tokens],
            cos=cos,
            sin=sin,
            k_scale=None,
            v_scale=None,
            is_neox=True,
            flash_layout=True,
            apply_scale=False,
            q_out=q,
            output_zeros=False,
        )

    def run(
        self,
        out: Tensor,
        q: Tensor,
        cache: KVCache,
        plan: interface.Plan,
        selected: Tensor | None = None,
    ) -> None:
        step = DevicePlan.of(plan)
        if step.sequences == 0 or q.shape[0] == 0:
            return
        if self._assembly and (shuffled := self._shuffled(cache)):
            if step.max_query_len <= self._most_tokens and step.sequences >= self._crowd:
                self._run_assembly(self._assembly, out, q, shuffled, step)
            else:
                self._ours_shuffled.run(out, q, shuffled, plan)
        elif self._fits_unified(cache):
            self._run_unified(out, q, cache, step)
        else:
            self._ours.run(out, q, cache, plan)

    def _fits_unified(self, cache: KVCache) -> bool:
        """AITER's Triton kernels make a matrix tile of each block."""
        block_size = cache.keys.shape[2]
        return 16 <= block_size <= 128 and block_size.bit_count() == 1 and self._unified_takes_spec

    def _shuffled(self, cache: KVCache) -> KVCache | None:
        return layout.for_assembly(cache, self._largest_span) if self._assembly else None

    def _run_assembly(
        self, decode: Callable[..., Any], out: Tensor, q: Tensor, cache: KVCache, step: DevicePlan
    ) -> None:
        sequences, rows, query_start = step.sequences, len(q), None
        if step.max_query_len > 1:
            query_start = step.query_start[: sequences + 1]
        else:  # Row i is sequence i, as long as padding comes last. Both hosts put it there.
            sequences = rows = min(sequences, rows)
        lengths = step.seq_lens.new_empty(step.sequences)
        scrub_unused(cache, step, layout.PACK, lengths)
        keys, values = layout.shuffled_views(cache)
        dense = out[:rows].contiguous()  # it takes no row stride for the output
        decode(
            Q=self._heads(q[:rows].contiguous()),
            K=keys,
            V=values,
            block_tables=step.block_table[:sequences],
            context_lens=lengths[:sequences],
            block_tables_stride0=step.block_table.stride(0),
            max_qlen=step.max_query_len,
            out_=self._heads(dense),
            qo_indptr=query_start,
        )
        out[:rows].copy_(dense)

    def _run_unified(self, out: Tensor, q: Tensor, cache: KVCache, step: DevicePlan) -> None:
        sliding_window = self._spec.sliding_window
        dtype = self._fp8.dtype if self._spec.fp8 else q.dtype
        # Newer releases write a row for each sequence of a decode step, padding included.
        sequences = min(step.sequences, len(q)) if step.max_query_len == 1 else step.sequences
        scrub_unused(cache, step)
        self._unified(
            q=self._heads(q),
            k=cache.keys.view(dtype).transpose(1, 2),
            v=cache.values.view(dtype).transpose(1, 2),
            out=self._heads(out),
            cu_seqlens_q=step.query_start[: sequences + 1],
            max_seqlen_q=step.max_query_len,
            seqused_k=step.seq_lens[:sequences],
            max_seqlen_k=step.limits.context,  # a graph replays this call for every length
            softmax_scale=self._spec.scale,
            causal=True,
            window_size=(sliding_window - 1, 0) if sliding_window else (-1, -1),
            block_table=step.block_table,
            softcap=0,
            q_descale=None,
            k_descale=self._k_descale,
            v_descale=self._v_descale,
            sinks=self._sinks,
        )

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self._spec.head_dim))


def scrub_unused(
    cache: KVCache, step: DevicePlan, pack: int | None = None, safe_lens: Tensor | None = None
) -> None:
    _, kv_heads, block_size, head_dim = cache.keys.shape
    staging_kernels.scrub_unused[step.sequences + 1, kv_heads](
        cache.keys,
        cache.values,
        step.query_start,
        step.slots,
        step.seq_lens,
        step.block_table,
        safe_lens,
        step.sequences,
        step.block_table.stride(0),
        cache.keys.stride()[:3],
        cache.values.stride()[:3],
        HEAD_DIM=head_dim,
        BLOCK_SIZE=block_size,
        PACK=pack,
        COLUMNS=next_power_of_2(head_dim),
    )


def _unified_takes(spec: AttentionSpec) -> bool:
    if spec.cache_dtype == torch.float32 and calls.is_at_least("0.1.16"):
        return False
    # In earlier releases, the kernel that merges split keys does not compile for a padded head.
    return spec.head_dim.bit_count() == 1 or calls.is_at_least("0.1.12")


def _find_assembly(spec: AttentionSpec, gpu: Gpu) -> Callable[..., Any] | None:
    covered = (
        calls.has_native_kernels(gpu.arch, spec.dtype)
        and spec.head_dim == 128
        and math.isclose(spec.scale, 128**-0.5)
        and spec.heads <= 16 * spec.kv_heads
        and spec.sliding_window is None
    )
    return attention_calls.find_or_log(attention_calls.ASSEMBLY_DECODE) if covered else None
