"""AITER's functions for attention and its caches."""

from atom_plugin.kernels.aiter.calls import Call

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
SPARSE_LATENT = Call(
    "aiter.ops.triton.unified_attention_sparse_mla",
    "unified_attention_sparse_mla",
    "q kv out cu_seqlens_q max_seqlen_q seqused_k max_seqlen_k softmax_scale topk_indices"
    " block_table kv_lora_rank",
)

# Assembly, CK and HIP, for Instinct GPUs and 16-bit dtypes.
ASSEMBLY_DECODE = Call(
    "aiter.ops.attention",
    "pa_fwd_asm",
    "Q K V block_tables context_lens block_tables_stride0 out_",
)
LATENT_DECODE = Call(
    "aiter.mla",
    "mla_decode_fwd",
    "q kv_buffer o qo_indptr kv_indptr kv_indices kv_last_page_lens max_seqlen_q sm_scale",
)
