"""AITER's latent attention: assembly for dense decoding, and its Triton kernel for sparse."""

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec, KVCache
from atom_plugin.kernels import interface
from atom_plugin.kernels.aiter import calls
from atom_plugin.kernels.aiter.attention import tiled
from atom_plugin.kernels.aiter.calls import attention as attention_calls
from atom_plugin.kernels.gpu import Gpu, KernelNames
from atom_plugin.kernels.triton.latent import TritonLatentAttention
from atom_plugin.kernels.triton.latent_kernels import list_slots
from atom_plugin.kernels.triton.plan import DevicePlan

_MOST_SLOTS = 64 << 20  # the assembly wants a list of every key of the step


class AiterLatentAttention(TritonLatentAttention):
    """Ours writes the cache, and takes the steps that AITER has no kernel for."""

    def __init__(self, spec: AttentionSpec, gpu: Gpu) -> None:
        super().__init__(spec, gpu)
        sizes = spec.value_dim, spec.head_dim - spec.value_dim
        if spec.fp8:
            raise interface.Unsupported("its FP8 latent attention would round the queries too")
        if spec.index_topk:
            if spec.heads % 16 or any(size < 16 or size.bit_count() > 1 for size in sizes):
                raise interface.Unsupported("it takes heads by 16, and sizes that are powers of 2")
        elif not calls.has_native_kernels(gpu.arch, spec.dtype) or spec.dtype != torch.bfloat16:
            raise interface.Unsupported("its assembly is for bf16 on Instinct GPUs")
        elif spec.heads not in (16, 128) or sizes != (512, 64):
            raise interface.Unsupported("its assembly takes 16 or 128 heads of 512 + 64")
        self._attend = (
            attention_calls.SPARSE_LATENT if spec.index_topk else attention_calls.LATENT_DECODE
        ).find()

    def kernels(self, cache: KVCache) -> KernelNames:
        if self._spec.index_topk:
            name = "aiter unified_attention_sparse_mla" if tiled(cache) else "triton"
            return KernelNames(name, name)
        decode = "aiter mla_decode_fwd" if cache.keys.is_contiguous() else "triton"
        return KernelNames("triton", decode)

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
        few_keys = step.sequences * step.limits.context <= _MOST_SLOTS
        if selected is not None and tiled(cache):
            self._run_sparse(out, q, cache, step, selected)
        elif (
            selected is None and step.max_query_len == 1 and few_keys and cache.keys.is_contiguous()
        ):
            self._decode(out, q, cache, step)
        else:
            super().run(out, q, cache, plan, selected)

    def _run_sparse(
        self, out: Tensor, q: Tensor, cache: KVCache, step: DevicePlan, selected: Tensor
    ) -> None:
        spec, slots = self._spec, selected.new_empty(selected.shape)
        list_slots[(len(q),)](
            slots,
            None,
            selected,
            *step.layout,
            selected.stride(0),
            spec.index_topk,
            cache.keys.shape[2],
            512,
        )
        self._attend(
            q=q.unflatten(1, (spec.heads, -1)),
            kv=cache.keys.transpose(1, 2),
            out=out.unflatten(1, (spec.heads, -1)),
            cu_seqlens_q=step.query_start[: step.sequences + 1],
            max_seqlen_q=step.max_query_len,
            seqused_k=step.seq_lens[: step.sequences],
            max_seqlen_k=step.limits.context,
            softmax_scale=spec.scale,
            topk_indices=slots,
            block_table=step.block_table,
            kv_lora_rank=spec.value_dim,
        )

    def _decode(self, out: Tensor, q: Tensor, cache: KVCache, step: DevicePlan) -> None:
        # Row i is sequence i, as long as padding comes last. Both hosts put it there.
        spec, rows = self._spec, min(step.sequences, q.shape[0])
        starts = step.seq_lens.new_zeros(rows + 1)
        torch.cumsum(step.seq_lens[:rows], 0, out=starts[1:])
        slots = starts.new_empty(rows * step.limits.context)
        list_slots[(rows,)](slots, starts, None, *step.layout, 0, None, cache.keys.shape[2], 512)
        dense = out[:rows].contiguous()
        self._attend(
            q=q[:rows].contiguous().unflatten(1, (spec.heads, -1)),
            kv_buffer=cache.keys.view(-1, 1, 1, spec.head_dim),  # in pages of one token
            o=dense.unflatten(1, (spec.heads, -1)),
            qo_indptr=torch.arange(rows + 1, dtype=torch.int32, device=q.device),
            kv_indptr=starts,
            kv_indices=slots,
            kv_last_page_lens=starts.new_ones(rows),
            max_seqlen_q=1,
            sm_scale=spec.scale,
        )
        out[:rows].copy_(dense)
