"""AITER's indexer: scores in FP8 for prefill, and its top-k."""

import torch
from torch import Tensor
from triton import cdiv

from atom_plugin.contract import AttentionSpec, KVCache, Limits
from atom_plugin.kernels import interface
from atom_plugin.kernels.aiter import calls
from atom_plugin.kernels.aiter.calls import attention as attention_calls
from atom_plugin.kernels.aiter.layout import HardwareFp8
from atom_plugin.kernels.gpu import Gpu, KernelNames
from atom_plugin.kernels.triton.indexer import TritonIndexer
from atom_plugin.kernels.triton.plan import DevicePlan, Prefill
from atom_plugin.kernels.triton.quantiser import Quantiser, ScaleLayout
from atom_plugin.quantised import Element, InputQuant


class AiterIndexer(TritonIndexer):
    """Ours scores the decodes: AITER's kernel for them wants a scale stored with each key."""

    def __init__(self, spec: AttentionSpec, gpu: Gpu) -> None:
        if not calls.has_native_kernels(gpu.arch, spec.dtype):
            raise interface.Unsupported(f"no native kernels for {spec.dtype} on {gpu.arch}")
        super().__init__(spec, gpu)
        self._fp8 = HardwareFp8.of(gpu.arch)
        # Each head of a query is rounded as DeepSeek rounds it, and its scale joins its weight.
        rounding = InputQuant(Element.FP8, spec.head_dim, power_of_two=True)
        self._quantise = Quantiser(rounding, self._fp8.dtype, ScaleLayout.BY_ROW, None)
        tiles = all(size >= 16 and size.bit_count() == 1 for size in (spec.heads, spec.head_dim))
        find = attention_calls.find_or_log
        self._fp8_scores = find(attention_calls.INDEX_SCORES) if spec.fp8 and tiles else None
        self._top_k = find(attention_calls.TOP_K)
        if self._fp8_scores is None and self._top_k is None:
            raise interface.Unsupported("it has no ordered top-k, and scores only an FP8 cache")

    def kernels(self, cache: KVCache) -> KernelNames:
        top_k = "aiter top_k_per_row_decode" if self._top_k else "triton"
        scores = "aiter fp8_mqa_logits" if self._fp8_scores else "triton"
        return KernelNames(f"{scores} and {top_k}", f"triton and {top_k}" if self._top_k else top_k)

    def workspace_bytes(self, limits: Limits) -> int:
        spec, scores = self._spec, super().workspace_bytes(limits)
        keys = (limits.context + 256) * (spec.head_dim + 4)  # in whole blocks, and their scales
        queries = limits.tokens * (spec.heads * (spec.head_dim + 8) + 4)
        padding = limits.tokens * 256 * 4  # of each row of its scores
        return scores + scores // 4 + keys + queries + padding  # the top-k keeps candidates

    def _score(
        self,
        q: Tensor,
        weights: Tensor,
        cache: KVCache,
        step: DevicePlan,
        longest: int,
        prefill: Prefill | None,
    ) -> Tensor:
        if prefill is None or self._fp8_scores is None:
            return super()._score(q, weights, cache, step, longest, prefill)
        spec = self._spec
        blocks = step.block_table[prefill.sequence, : cdiv(longest, cache.keys.shape[2])]
        keys = cache.keys.index_select(0, blocks).view(-1, spec.head_dim)[:longest]
        codes, scales = self._quantise(q)
        key_counts = step.key_counts[step.first_token :][: len(q)]
        return self._fp8_scores(
            Q=codes.unflatten(1, (spec.heads, -1)),
            KV=keys.view(self._fp8.dtype),
            kv_scales=scales.new_ones(longest),  # a common factor changes no choice
            weights=scales.mul_(weights),
            cu_starts=torch.zeros_like(key_counts),
            cu_ends=key_counts,
        )

    def _keep_best(self, selected: Tensor, scores: Tensor | None, step: DevicePlan) -> None:
        if scores is None or self._top_k is None or not selected.is_contiguous():
            return super()._keep_best(selected, scores, step)
        self._top_k(
            logits=scores,
            next_n=1,
            seqLens=step.key_counts[step.first_token :][: len(selected)],
            indices=selected,
            numRows=len(selected),
            stride0=scores.stride(0),
            stride1=1,
            k=selected.shape[1],
            stable=True,  # or ranks could settle a tie differently
        )
