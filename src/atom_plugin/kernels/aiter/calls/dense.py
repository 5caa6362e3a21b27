"""AITER's functions for norms and matrix products."""

from atom_plugin.kernels.aiter.calls import Call

_ADD_NORM = "rmsnorm2d_fwd_with_add", "out input residual_in residual_out weight epsilon"
_FP8, _FP4 = "aiter.ops.gemm_op_a8w8", "aiter.ops.gemm_op_a4w4"
_SHUFFLED = "XQ WQ x_scale w_scale"

# Written in Triton, for any GPU.
TRITON_ADD_NORM = Call("aiter.ops.triton.rmsnorm", *_ADD_NORM)
# Also in Triton, but tuned only for Instinct GPUs.
CHANNEL_GEMM = Call("aiter.ops.triton.gemm_a8w8", "gemm_a8w8", "x w x_scale w_scale dtype y")
BLOCK_GEMM = Call(
    "aiter.ops.triton.gemm_a8w8_blockscale", "gemm_a8w8_blockscale", "x w x_scale w_scale dtype y"
)
MXFP4_GEMM = Call(
    "aiter.ops.triton.gemm_afp4wfp4", "gemm_afp4wfp4", "x w x_scales w_scales dtype y"
)

# Assembly, CK and HIP, for Instinct GPUs and 16-bit dtypes.
ADD_NORM = Call("aiter.ops.rmsnorm", *_ADD_NORM)
GEMM = Call("aiter.tuned_gemm", "gemm_a16w16", "A B bias otype")
GEMM_TUNING = Call("aiter.tuned_gemm", "get_GEMM_A16W16_config", "M N K bias dtype otype")
SILU_GATE = Call("aiter.ops.activation", "silu_and_mul", "out input")

# On shuffled weights.
SHUFFLED_CHANNEL_CK = Call(_FP8, "gemm_a8w8_bpreshuffle_ck", f"{_SHUFFLED} Out")
SHUFFLED_BLOCK_CK = Call(_FP8, "gemm_a8w8_blockscale_bpreshuffle_ck", f"{_SHUFFLED} Out")
FP4_TUNING = Call(_FP4, "get_GEMM_config", "M N K")
FP4_ASSEMBLY = Call(_FP4, "gemm_a4w4_asm", "A B A_scale B_scale out kernelName log2_k_split")
FP4_CK = Call(_FP4, "gemm_a4w4_blockscale", f"{_SHUFFLED} Out splitK")

# The same, but not in PyPI's release.
CHANNEL_TUNING = Call(_FP8, "get_GEMM_config_with_quant_type", "M N K q_dtype_w")
HAS_FLYDSL = Call(_FP8, "is_flydsl_available", "")
SHUFFLED_CHANNEL_SPLIT_CK = Call(_FP8, "gemm_a8w8_bpreshuffle_ck", f"{_SHUFFLED} Out splitK")
SHUFFLED_CHANNEL_CKTILE = Call(_FP8, "gemm_a8w8_bpreshuffle_cktile", f"{_SHUFFLED} out splitK")
SHUFFLED_CHANNEL_FLYDSL = Call(_FP8, "gemm_a8w8_bpreshuffle_flydsl", f"{_SHUFFLED} Out config")
SHUFFLED_BLOCK_GEMM = Call(_FP8, "gemm_a8w8_blockscale_bpreshuffle", f"{_SHUFFLED} dtype out")
FP4_NAMED_CK = Call(_FP4, "gemm_a4w4_blockscale", f"{_SHUFFLED} Out splitK kernelName")
