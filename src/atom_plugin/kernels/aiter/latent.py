"""AITER's latent attention: assembly for the absorbed form, flash attention for the expanded."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from atom_plugin.contract import AttentionSpec, KVCache, Limits
from atom_plugin.kernels import interface
from atom_plugin.kernels.aiter import calls
from atom_plugin.kernels.aiter.calls import attention as attention_calls
from atom_plugin.kernels.aiter.latent_assembly import LatentAssembly
from atom_plugin.kernels.aiter.layout import HardwareFp8
from atom_plugin.kernels.gpu import Gpu, KernelNames
from atom_plugin.kernels.triton.attention import CacheWriter
from atom_plugin.kernels.triton.expanded import Wave
from atom_plugin.kernels.triton.latent import TritonLatentAttention
from atom_plugin.kernels.triton.plan import DevicePlan


class AiterLatentAttention(TritonLatentAttention):
    """Ours writes the cache, and takes whichever form AITER has no kernel for."""

    def __init__(self, spec: AttentionSpec, gpu: Gpu) -> None:
        super().__init__(spec, gpu)
        self._flash = _find_flash(spec, gpu)
        self._assembly: LatentAssembly | None = None
        try:
            self._assembly = LatentAssembly(spec, gpu)
        except interface.Unsupported:
            if self._flash is None:
                raise
        self.multiplies_in_fp8 = spec.fp8 and self._assembly is not None
        self._assembly_writer = CacheWriter(spec, gpu, fp8_nan=HardwareFp8.of(gpu.arch).nan)

    def kernels(self, cache: KVCache) -> KernelNames:
        absorbed = "aiter mla_decode_stage1_asm_fwd" if self._assembly_for(cache) else "triton"
        if self._spec.expanded is None:
            return KernelNames(absorbed, absorbed)
        expanded = "aiter flash_attn_varlen_func" if self._flash else "triton"
        if self._spec.index_topk and expanded != absorbed:
            expanded += f", and past {self._spec.index_topk} keys {absorbed}"
        return KernelNames(expanded, absorbed)

    def workspace_bytes(self, limits: Limits) -> int:
        assembly = self._assembly.workspace_bytes(limits) if self._assembly else 0
        return max(assembly, super().workspace_bytes(limits))

    def rotate_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        cos_sin: Tensor | None,
        cache: KVCache,
        plan: interface.Plan,
    ) -> None:
        if self._assembly_for(cache):
            self._assembly_writer.rotate_and_cache(q, k, v, cos_sin, cache, plan)
        else:
            super().rotate_and_cache(q, k, v, cos_sin, cache, plan)

    def run(
        self,
        out: Tensor,
        q: Tensor,
        cache: KVCache,
        plan: interface.Plan,
        selected: Tensor | None = None,
    ) -> None:
        step, assembly = DevicePlan.of(plan), self._assembly_for(cache)
        if assembly and step.sequences:
            assembly.run(out, q, cache, step, selected)
        else:
            super().run(out, q, cache, plan, selected)

    def _assembly_for(self, cache: KVCache) -> LatentAssembly | None:
        return self._assembly if LatentAssembly.can_address(cache) else None

    def _flash_attention(
        self, out: Tensor, q: Tensor, k: Tensor, v: Tensor, wave: Wave
    ) -> Tensor | None:
        if self._flash is None:
            return super()._flash_attention(out, q, k, v, wave)
        result = self._flash(
            q=q,
            k=k,
            v=v,
            cu_seqlens_q=wave.query_start,
            cu_seqlens_k=wave.key_start,
            max_seqlen_q=wave.most_queries,
            max_seqlen_k=wave.most_keys,
            softmax_scale=float(self._spec.scale),
            causal=wave.causal,
            return_lse=wave.is_partial,  # its newest kernel for gfx950 gives none
            out=out,
        )
        attended, log_masses = result if wave.is_partial else (result, None)
        if attended.data_ptr() != out.data_ptr():
            out.copy_(attended)
        return log_masses


def _find_flash(spec: AttentionSpec, gpu: Gpu) -> Callable[..., Any] | None:
    if spec.expanded is None or not calls.has_native_kernels(gpu.arch, spec.dtype):
        return None
    key_dim, value_dim = spec.expanded
    # CK is built for keys and values of one size, and for DeepSeek's.
    if (key_dim, value_dim) != (192, 128) and not (key_dim == value_dim <= 256):
        return None
    return attention_calls.find_or_log(attention_calls.FLASH_ATTENTION)
