"""AITER's functions for norms and matrix products."""

from atom_plugin.kernels.aiter.calls import Call

_ADD_NORM = "rmsnorm2d_fwd_with_add", "out input residual_in residual_out weight epsilon"

# Written in Triton, for any GPU.
TRITON_ADD_NORM = Call("aiter.ops.triton.rmsnorm", *_ADD_NORM)
# Also in Triton, but tuned only for Instinct GPUs.
CHANNEL_GEMM = Call("aiter.ops.triton.gemm_a8w8", "gemm_a8w8", "x w x_scale w_scale dtype")
BLOCK_GEMM = Call(
    "aiter.ops.triton.gemm_a8w8_blockscale", "gemm_a8w8_blockscale", "x w x_scale w_scale dtype"
)
MXFP4_GEMM = Call("aiter.ops.triton.gemm_afp4wfp4", "gemm_afp4wfp4", "x w x_scales w_scales dtype")
MXFP4_ROUNDING = Call("aiter.ops.triton.quant", "dynamic_mxfp4_quant", "x")

# Assembly, CK and HIP, for Instinct GPUs and 16-bit dtypes.
ADD_NORM = Call("aiter.ops.rmsnorm", *_ADD_NORM)
GEMM = Call("aiter.tuned_gemm", "gemm_a16w16", "A B bias otype")
SILU_GATE = Call("aiter.ops.activation", "silu_and_mul", "out input")
