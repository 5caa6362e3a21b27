"""AITER's functions for attention and its caches."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from atom_plugin.kernels.aiter.calls import Call
from atom_plugin.kernels.interface import Unsupported
from atom_plugin.log import logger

# Written in Triton, for any GPU.
ROTATE_AND_CACHE = Call(
    "aiter.ops.triton.fused_kv_cache",
    "fused_qk_rope_reshape_and_cache",
    "q k v key_cache value_cache slot_mapping pos cos sin k_scale v_scale is_neox flash_layout"
    " apply_scale q_out output_zeros",
)
UNIFIED_ATTENTION = Call(
    "aiter.ops.triton.unified_attention",
    "unified_attention",
    "q k v out cu_seqlens_q max_seqlen_q seqused_k max_seqlen_k softmax_scale causal window_size"
    " block_table softcap q_descale k_descale v_descale sinks",
)
INDEX_SCORES = Call(
    "aiter.ops.triton.fp8_mqa_logits",
    "fp8_mqa_logits",
    "Q KV kv_scales weights cu_starts cu_ends",
)

# Assembly, CK and HIP, for Instinct GPUs and 16-bit dtypes.
ASSEMBLY_DECODE = Call(
    "aiter.ops.attention",
    "pa_fwd_asm",
    "Q K V block_tables context_lens block_tables_stride0 max_qlen out_ qo_indptr",
)
_LATENT_KEYWORDS = (
    "Q KV qo_indptr kv_indptr kv_page_indices kv_last_page_lens num_kv_splits_indptr work_indptr"
    " work_info_set max_seqlen_q softmax_scale splitData splitLse output q_scale kv_scale"
)
LATENT_DECODE = Call(
    "aiter.ops.attention",
    "mla_decode_stage1_asm_fwd",
    f"{_LATENT_KEYWORDS} work_meta_data page_size nhead_kv",
)
FLASH_ATTENTION = Call(
    "aiter.ops.mha",
    "flash_attn_varlen_func",
    "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k softmax_scale causal return_lse out",
)
TOP_K = Call(
    "aiter.ops.topk",
    "top_k_per_row_decode",
    "logits next_n seqLens indices numRows stride0 stride1 k stable",
)


def find_latent_decode() -> Callable[..., Any]:
    """For pages of one key, and no persistent schedule. Release 0.1.7 has other parameters."""
    try:
        attend = LATENT_DECODE.find()
    except Unsupported as reason:
        try:
            older = replace(LATENT_DECODE, keywords=f"{_LATENT_KEYWORDS} work_metadata").find()
        except Unsupported:
            raise reason from None
        return functools.partial(older, work_metadata=None)
    return functools.partial(attend, work_meta_data=None, page_size=1, nhead_kv=1)


def find_or_log(call: Call) -> Callable[..., Any] | None:
    """For a kernel that an op can do without."""
    try:
        return call.find()
    except Unsupported as reason:
        _log_once(call.name, str(reason))
        return None


@functools.cache
def _log_once(name: str, reason: str) -> None:
    logger.info("atom: our Triton kernel takes the place of AITER's %s: %s", name, reason)
