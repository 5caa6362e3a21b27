"""AITER's functions for routing and experts."""

import importlib
from typing import Any

from atom_plugin.kernels.aiter.calls import Call, import_failure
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
QUANTISED_EXPERTS = Call(
    FUSED_EXPERTS.module,
    FUSED_EXPERTS.name,
    f"{FUSED_EXPERTS.keywords} quant_type w1_scale w2_scale",
)


def quantisation_type(name: str) -> Any:
    if failure := import_failure("aiter.ops.enum"):
        raise Unsupported(failure)
    found = getattr(importlib.import_module("aiter.ops.enum").QuantType, name, None)
    if found is None:
        raise Unsupported(f"QuantType has no {name}")
    return found
