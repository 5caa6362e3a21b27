"""Every AITER function that we call, and the keywords that we call it with.

AITER moves modules and reorders parameters between releases, so each is probed before it is used.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from atom_plugin.kernels.interface import Unsupported


@dataclass(frozen=True)
class Call:
    module: str
    name: str
    keywords: str

    def find(self) -> Callable[..., Any]:
        """The function, or `Unsupported` with what became of it."""
        if failure := import_failure(self.module):
            raise Unsupported(failure)
        function = getattr(importlib.import_module(self.module), self.name, None)
        if function is None:
            raise Unsupported(f"{self.module} has no {self.name}")
        required, ours = _parameters(function, self.name), set(self.keywords.split())
        if gone := sorted(ours - set(required)):
            raise Unsupported(f"{self.name} no longer takes {', '.join(gone)}")
        if new := [name for name in required if required[name] and name not in ours]:
            raise Unsupported(f"{self.name} now needs {', '.join(new)}")
        return function


@functools.cache
def import_failure(module: str = "aiter") -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # importing AITER runs ROCm's tools and a compiler
        return f"{module} cannot be imported ({type(error).__name__}: {error})"
    return None


def _parameters(function: Callable[..., Any], name: str) -> dict[str, bool]:
    """Whether each is required. A compiled op shows its own only in its torch schema."""
    declared = inspect.signature(function).parameters.values()
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    named = {p.name: p.default is p.empty for p in declared if p.kind not in variadic}
    if named or not hasattr(torch.ops.aiter, name):
        return named
    arguments = getattr(torch.ops.aiter, name).default._schema.arguments
    return {argument.name: not argument.has_default_value() for argument in arguments}


_ADD_NORM = "rmsnorm2d_fwd_with_add", "out input residual_in residual_out weight epsilon"

# Written in Triton, for any GPU.
TRITON_ADD_NORM = Call("aiter.ops.triton.rmsnorm", *_ADD_NORM)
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
SOFTMAX_ROUTING = Call(
    "aiter.ops.moe_op",
    "topk_softmax",
    "topk_weights topk_indices token_expert_indices gating_output need_renorm",
)
SIGMOID_ROUTING = Call(
    "aiter.ops.topk",
    "biased_grouped_topk",
    "gating_output correction_bias topk_weights topk_ids num_expert_group topk_group need_renorm"
    " routed_scaling_factor",
)
FUSED_EXPERTS = Call("aiter.fused_moe", "fused_moe", "hidden_states w1 w2 topk_weight topk_ids")
QUANTISED_EXPERTS = Call(
    FUSED_EXPERTS.module,
    FUSED_EXPERTS.name,
    f"{FUSED_EXPERTS.keywords} quant_type w1_scale w2_scale",
)
SHUFFLE_SCALES = Call("aiter.utility.fp4_utils", "e8m0_shuffle", "scale")
SHUFFLE = Call("aiter.ops.shuffle", "shuffle_weight", "x layout")  # plain torch


def quantisation_type(name: str) -> Any:
    if failure := import_failure("aiter.ops.enum"):
        raise Unsupported(failure)
    found = getattr(importlib.import_module("aiter.ops.enum").QuantType, name, None)
    if found is None:
        raise Unsupported(f"QuantType has no {name}")
    return found


def has_native_kernels(arch: str, dtype: torch.dtype) -> bool:
    return arch in ("gfx942", "gfx950") and dtype in (torch.bfloat16, torch.float16)
