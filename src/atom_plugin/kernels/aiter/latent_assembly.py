"""Absorbed latent attention on AITER's assembly.

Each token is given to it as a sequence of its own, with a list of its keys' slots. So one kernel
serves decoding, rows of several tokens and sparse attention. Where it has a multi-token kernel, a
verify step is given by sequence instead, so that a token and its drafts read their keys once.

We call the first stage alone, and merge its splits ourselves. `mla_decode_fwd` keeps its split
offsets in a cache that frees them under a captured graph, and guesses which splits were written by
a tile size that gfx950's FP8 kernel no longer has.
"""

import torch
from torch import Tensor
from triton import cdiv

from atom_plugin.contract import LONGEST_DECODE, AttentionSpec, KVCache, Limits
from atom_plugin.kernels.aiter import calls, staging_kernels
from atom_plugin.kernels.aiter.calls import attention as attention_calls
from atom_plugin.kernels.aiter.layout import HardwareFp8
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import Unsupported
from atom_plugin.kernels.triton.attention import count_splits
from atom_plugin.kernels.triton.latent import merge_splits
from atom_plugin.kernels.triton.plan import DevicePlan

_LARGEST_CACHE = 2**32 - 16  # in bytes: its offsets have 32 bits, and so has its buffer's size
# Tokens are taken in waves, whose lists and whose heads stay within these.
_MOST_SLOTS = 64 << 20
_MOST_HEADS = 64 << 10
_PROGRAMS_PER_UNIT = 2  # a compute unit runs only one at a time
_LISTED_KEYS = 512


class LatentAssembly:
    def __init__(self, spec: AttentionSpec, gpu: Gpu) -> None:
        if not calls.has_native_kernels(gpu.arch, spec.dtype) or spec.dtype != torch.bfloat16:
            raise Unsupported("its assembly is for bf16 on Instinct GPUs")
        if (spec.value_dim, spec.head_dim) != (512, 576):
            raise Unsupported("its assembly takes heads of 512 + 64")
        self._spec, self._gpu, self._attend = spec, gpu, attention_calls.find_latent_decode()
        # Every release has kernels for 16 and 128 heads. Other numbers are padded and cut up.
        self._group_heads = 128 if spec.heads % 128 == 0 else 16
        self._groups = cdiv(spec.heads, self._group_heads)
        self._padded_heads = self._groups * self._group_heads
        self._widths = _multi_token_widths(spec, gpu.arch)
        self._fp8 = HardwareFp8.of(gpu.arch)
        # Queries are rounded with a scale of 1, as the hosts round them.
        self._q_scale = self._fp8.scale(1.0, gpu.device) if spec.fp8 else None
        self._kv_scale = self._fp8.scale(spec.cache_scales[0], gpu.device) if spec.fp8 else None

    @staticmethod
    def can_address(cache: KVCache) -> bool:
        return cache.keys.is_contiguous() and cache.keys.nbytes <= _LARGEST_CACHE

    def workspace_bytes(self, limits: Limits) -> int:
        spec, longest = self._spec, min(limits.context, self._spec.index_topk or limits.context)
        rows = min(limits.tokens, self._wave(1)) * self._groups
        longest += max(self._widths, default=0)
        slots = min(rows * longest, max(self._groups * longest, _MOST_SLOTS))
        programs = self._gpu.compute_units * _PROGRAMS_PER_UNIT
        parts = max(rows, programs * max(self._widths, default=1))
        per_head = 2 * rows * (spec.head_dim + spec.value_dim) + 4 * parts * (spec.value_dim + 1)
        return 4 * (slots + 4 * (rows + 1)) + per_head * self._group_heads

    def run(
        self, out: Tensor, q: Tensor, cache: KVCache, step: DevicePlan, selected: Tensor | None
    ) -> None:
        longest = min(step.longest, self._spec.index_topk or step.longest)
        if width := self._verify_width(len(q), step):
            # Drafts may pass the context's end, and a list cut short would shift the causal mask.
            return self._run_wave(out, q, cache, step, None, longest + width - 1, width)
        wave = self._wave(longest)
        for first in range(0, len(q), wave):
            rows = slice(first, first + wave)
            chosen = None if selected is None else selected[rows]
            self._run_wave(out[rows], q[rows], cache, step.from_token(first), chosen, longest)

    def _verify_width(self, tokens: int, step: DevicePlan) -> int | None:
        """The `max_seqlen_q` at which the step is taken by sequence, in one wave, if it is."""
        places = step.sequences * step.max_query_len
        # Every sequence costs as much as the widest, so a short prompt among decodes would not pay.
        if step.max_query_len == 1 or not tokens <= places < 2 * tokens:
            return None
        if step.sequences > self._wave(step.longest + LONGEST_DECODE) or tokens > self._wave(1):
            return None
        return next((width for width in self._widths if width >= step.max_query_len), None)

    def _wave(self, longest: int) -> int:
        return max(
            1, min(_MOST_SLOTS // (longest * self._groups), _MOST_HEADS // self._padded_heads)
        )

    def _run_wave(
        self,
        out: Tensor,
        q: Tensor,
        cache: KVCache,
        step: DevicePlan,
        selected: Tensor | None,
        longest: int,
        width: int = 1,
    ) -> None:
        spec, heads, rows = self._spec, self._group_heads, len(q) * self._groups
        lists, layout = (
            (rows, step.layout) if width == 1 else (step.sequences, step.last_tokens_layout)
        )
        splits = count_splits(self._gpu.compute_units * _PROGRAMS_PER_UNIT // lists, longest)
        slots = q.new_empty(lists * longest, dtype=torch.int32)
        slot_starts, row_starts, split_starts, last_page_lens = slots.new_empty((4, lists + 1))
        log_masses = q.new_empty((lists * width, splits, heads, 1), dtype=torch.float32)
        staging_kernels.list_slots[lists, splits](
            slots,
            slot_starts,
            row_starts,
            split_starts,
            last_page_lens,
            log_masses,
            cache.keys,
            selected,
            *layout,
            0 if selected is None else selected.stride(0),
            longest,
            splits,
            width * splits * heads,
            GROUPS=self._groups,
            HEAD_DIM=spec.head_dim,
            BLOCK_SIZE=cache.keys.shape[2],
            KEYS=_LISTED_KEYS,
        )
        in_place = self._padded_heads == spec.heads and out.is_contiguous()
        # With one split the kernels write the result itself, except bf16's for 16 heads of a token.
        is_final = splits == 1 and (spec.fp8 or heads == 128 or width > 1)
        padded = out if in_place else out.new_empty((len(q), self._padded_heads * spec.value_dim))
        if is_final and width > 1 and not in_place:
            padded.zero_()  # it leaves out the tokens of no sequence
        shape = rows, splits, heads, spec.value_dim
        partials = padded.view(shape) if is_final else log_masses.new_empty(shape)
        keys = cache.keys.view(self._fp8.dtype) if spec.fp8 else cache.keys
        self._attend(
            Q=self._staged(q).view(rows, heads, spec.head_dim),
            KV=keys.view(-1, 1, 1, spec.head_dim),
            qo_indptr=row_starts if width == 1 else step.query_start[: lists + 1],
            kv_indptr=slot_starts,
            kv_page_indices=slots,
            kv_last_page_lens=last_page_lens[:lists],
            num_kv_splits_indptr=split_starts,
            work_indptr=None,
            work_info_set=None,
            max_seqlen_q=width,
            softmax_scale=float(spec.scale),
            splitData=partials,
            splitLse=log_masses[:rows],
            output=padded.view(rows, heads, spec.value_dim),
            q_scale=self._q_scale,
            kv_scale=self._kv_scale,
        )
        if not is_final:
            merge_splits(out, partials, log_masses)
        elif not in_place:
            out.copy_(padded[:, : out.shape[1]])

    def _staged(self, q: Tensor) -> Tensor:
        spec, width = self._spec, self._padded_heads * self._spec.head_dim
        if not spec.fp8 and width == q.shape[1]:
            return q.contiguous()
        staged = q.new_empty((len(q), width), dtype=spec.cache_dtype)
        staging_kernels.stage_queries[len(q), cdiv(width, 1024)](
            staged,
            q,
            q.stride(0),
            WIDTH=q.shape[1],
            PADDED_WIDTH=width,
            FP8_NAN=self._fp8.nan,
            COLUMNS=1024,
        )
        return staged.view(self._fp8.dtype) if spec.fp8 else staged


def _multi_token_widths(spec: AttentionSpec, arch: str) -> range:
    """The values of `max_seqlen_q` whose kernels are right with split keys: see docs/emulator.md.

    They are for 16 heads. With 128, a token fills a workgroup, and so shares no keys.
    """
    if spec.heads > 16 or spec.index_topk:
        return range(0)
    if not spec.fp8:
        return range(2, LONGEST_DECODE + 1)
    return range(3, 5) if arch == "gfx942" else range(0)
