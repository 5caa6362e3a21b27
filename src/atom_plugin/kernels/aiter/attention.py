"""AITER's attention. Which kernels serve a layer depends on the cache that the host gives it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec, KVCache, Limits
from atom_plugin.kernels import interface
from atom_plugin.kernels.aiter import calls, layout
from atom_plugin.kernels.aiter.calls import attention as attention_calls
from atom_plugin.kernels.gpu import Gpu, KernelNames
from atom_plugin.kernels.triton.attention import TritonAttention
from atom_plugin.kernels.triton.plan import DevicePlan
from atom_plugin.log import logger


class AiterAttention:
    def __init__(self, spec: AttentionSpec, gpu: Gpu, sinks: Tensor | None) -> None:
        if spec.fp8 and gpu.arch == "gfx942":
            raise interface.Unsupported("it reads gfx942's own FP8, and the cache holds OCP's")
        self._spec, self._gpu = spec, gpu
        scales = torch.tensor(spec.cache_scales, dtype=torch.float32, device=gpu.device)
        self._cache_scales = scales.split(1) if spec.fp8 else (None, None)
        self._unified = attention_calls.UNIFIED_ATTENTION.find()
        self._rotate = attention_calls.ROTATE_AND_CACHE.find()
        self._assembly = _find_assembly(spec, gpu) if sinks is None and not spec.fp8 else None
        self._sinks = None if sinks is None else sinks.to(gpu.device)
        self._ours = TritonAttention(spec, gpu, sinks=sinks)
        self._ours_shuffled = TritonAttention(spec, gpu, layout.PACK)

    def new_plan(self, limits: Limits) -> interface.Plan:
        return DevicePlan(limits, self._gpu.device)

    def kernels(self, cache: KVCache) -> KernelNames:
        if self._assembly and layout.for_assembly(cache):
            return KernelNames("triton", "aiter pa_fwd_asm")
        name = "aiter unified_attention" if tiled(cache) else "triton"
        return KernelNames(name, name)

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
        if self._assembly and (shuffled := layout.for_assembly(cache)):
            return self._ours_shuffled.rotate_and_cache(q, k, v, cos_sin, shuffled, plan)
        # AITER turns whole heads, and its newer releases refuse an fp16 or fp32 cache.
        covered = (
            spec.cache_dtype == torch.bfloat16 and tiled(cache) and spec.head_dim.bit_count() == 1
        )
        if (
            v is None
            or cos_sin is None
            or cos_sin.shape[1] != spec.head_dim
            or not covered
            or tokens == 0
        ):
            return self._ours.rotate_and_cache(q, k, v, cos_sin, cache, plan)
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
        step, spec = DevicePlan.of(plan), self._spec
        if step.sequences == 0 or q.shape[0] == 0:
            return
        if self._assembly and (shuffled := layout.for_assembly(cache)):
            # The assembly does not split the keys, so a small batch would leave the GPU idle.
            busy = step.sequences * spec.heads > 2 * self._gpu.compute_units
            if step.max_query_len == 1 and busy:
                self._run_assembly(self._assembly, out, q, shuffled, step)
            else:
                self._ours_shuffled.run(out, q, shuffled, plan)
        elif tiled(cache):
            self._run_unified(out, q, cache, step)
        else:
            self._ours.run(out, q, cache, plan)

    def _run_assembly(
        self, decode: Callable[..., Any], out: Tensor, q: Tensor, cache: KVCache, step: DevicePlan
    ) -> None:
        # Row i is sequence i, as long as padding comes last. Both hosts put it there.
        rows = min(step.sequences, q.shape[0])
        keys, values = layout.shuffled_views(cache)
        dense = out[:rows].contiguous()  # it has one row stride for both the query and the output
        decode(
            Q=self._heads(q[:rows].contiguous()),
            K=keys,
            V=values,
            block_tables=step.block_table[:rows],
            context_lens=step.seq_lens[:rows],
            block_tables_stride0=step.block_table.stride(0),
            out_=self._heads(dense),
        )
        out[:rows].copy_(dense)

    def _run_unified(self, out: Tensor, q: Tensor, cache: KVCache, step: DevicePlan) -> None:
        sliding_window, dtype = self._spec.sliding_window, (
            torch.float8_e4m3fn if self._spec.fp8 else q.dtype
        )
        self._unified(
            q=self._heads(q),
            k=cache.keys.view(dtype).transpose(1, 2),
            v=cache.values.view(dtype).transpose(1, 2),
            out=self._heads(out),
            cu_seqlens_q=step.query_start[: step.sequences + 1],
            max_seqlen_q=step.max_query_len,
            seqused_k=step.seq_lens[: step.sequences],
            max_seqlen_k=step.limits.context,  # a graph replays this call for every length
            softmax_scale=self._spec.scale,
            causal=True,
            window_size=(sliding_window - 1, 0) if sliding_window else (-1, -1),
            block_table=step.block_table,
            softcap=0,
            q_descale=None,
            k_descale=self._cache_scales[0],
            v_descale=self._cache_scales[1],
            sinks=self._sinks,
        )

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self._spec.head_dim))


def tiled(cache: KVCache) -> bool:
    """AITER's Triton kernels make a matrix tile of each block."""
    block_size = cache.keys.shape[2]
    return 16 <= block_size <= 128 and block_size.bit_count() == 1


def _find_assembly(spec: AttentionSpec, gpu: Gpu) -> Callable[..., Any] | None:
    covered = (
        calls.has_native_kernels(gpu.arch, spec.dtype)
        and spec.head_dim == 128
        and math.isclose(spec.scale, 128**-0.5)
        and spec.heads <= 16 * spec.kv_heads
        and spec.sliding_window is None
    )
    return _assembly_decode() if covered else None


@functools.cache
def _assembly_decode() -> Callable[..., Any] | None:
    try:
        return attention_calls.ASSEMBLY_DECODE.find()
    except interface.Unsupported as reason:
        logger.info("atom: decoding without AITER's assembly: %s", reason)
        return None
