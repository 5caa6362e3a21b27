"""AITER's functions for routing and experts."""

import importlib
from typing import Any

from atom_plugin.kernels.aiter.calls import Call
from atom_plugin.kernels.interface import Unsupported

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
INTERLEAVED_WEIGHT = Call("aiter.ops.shuffle", "shuffle_weight_a16w4", "src NLane gate_up")
INTERLEAVED_SCALES = Call("aiter.ops.shuffle", "shuffle_scale_a16w4", "src experts_cnt gate_up")
# Never called. The releases that have it also have tiles for widths that PyPI's must pad.
NARROW_TILES = Call("aiter.ops.flydsl.moe_kernels", "pick_flydsl_stage2_tile_k", "inter_dim")


def fused_experts_with(*keywords: str) -> Call:
    """Which further keywords it gets depends on the format, and on the release."""
    every = dict.fromkeys([*FUSED_EXPERTS.keywords.split(), *keywords])
    return Call(FUSED_EXPERTS.module, FUSED_EXPERTS.name, " ".join(every))


def is_present(call: Call) -> bool:
    try:
        call.find()
    except Unsupported:
        return False
    return True


def enum_member(enum: str, name: str) -> Any:
    """Such as `QuantType.per_Token`."""
    found = getattr(getattr(importlib.import_module("aiter.ops.enum"), enum, None), name, None)
    if found is None:
        raise Unsupported(f"it has no {enum}.{name}")
    return found
