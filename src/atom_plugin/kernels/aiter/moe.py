"""AITER's routing and fused experts, which it has only for Instinct GPUs and 16-bit dtypes."""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from atom_plugin.kernels.aiter import expert_layout
from atom_plugin.kernels.aiter.calls import moe as moe_calls
from atom_plugin.kernels.aiter.expert_layout import SWIGLU, Sizes
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import (
    ExpertChoice,
    ExpertWeights,
    Projection,
    Routing,
    Unsupported,
)
from atom_plugin.kernels.triton.matrix import Matrix
from atom_plugin.quantised import Element, InputQuant, Quantised

_GROUP_COUNTS = (1, 2, 4, 8)  # on any other, its sigmoid routing aborts the process
_ROUTED_PER_UNIT = 212  # more tokens than this go to a kernel that few routings fit
# AITER's setting: the tokens in a step from which its clamped experts round inputs to MXFP8.
MXFP8_FROM_TOKENS = "AITER_BF16_FP8_MOE_BOUND"
_NEVER = str(2**31 - 1)


class AiterRouter:
    def __init__(self, projection: Projection, routing: Routing, gpu: Gpu) -> None:
        count, correction = len(projection.weight), routing.correction_bias
        if correction is None and (routing.n_group > 1 or count.bit_count() != 1):
            raise Unsupported("its softmax routing takes a power of two of experts, in one group")
        if routing.n_group not in _GROUP_COUNTS:
            raise Unsupported("its sigmoid routing takes 1, 2, 4 or 8 groups")
        call = moe_calls.SOFTMAX_ROUTING if correction is None else moe_calls.SIGMOID_ROUTING
        self._choose, self._routing = call.find(), routing
        self._scorer = Matrix(projection.weight, gpu)  # ours, for scores in fp32
        self._bias = None if projection.bias is None else projection.bias.to(gpu.device)
        self._correction = None if correction is None else correction.to(gpu.device)
        self._most_tokens = _ROUTED_PER_UNIT * gpu.compute_units
        shared = range(count, count + routing.shared)
        self._lowest_ids, self._highest_ids = (
            torch.tensor([*[bound] * routing.top_k, *shared], dtype=torch.int32, device=gpu.device)
            for bound in (0, count - 1)
        )

    def __call__(self, choice: ExpertChoice, x: Tensor) -> None:
        self._scorer.project(choice.scores, x, self._bias)
        for start in range(0, len(x), self._most_tokens):
            self._route(ExpertChoice(*(part[start : start + self._most_tokens] for part in choice)))
        # One launch fills in the shared experts, and bounds those of a NaN row, which may be any.
        torch.clamp(choice.ids, self._lowest_ids, self._highest_ids, out=choice.ids)
        if self._routing.shared:
            choice.weights[:, self._routing.top_k :].fill_(1)

    def _route(self, choice: ExpertChoice) -> None:
        routing, scores = self._routing, choice.scores.contiguous()
        ids, weights = choice.ids[:, : routing.top_k], choice.weights[:, : routing.top_k]
        if self._correction is None:
            self._choose(
                topk_weights=weights,
                topk_indices=ids,
                token_expert_indices=ids.new_empty(ids.shape),
                gating_output=scores,
                need_renorm=routing.renormalize,
            )
            if routing.scale != 1:
                weights *= routing.scale
        else:
            self._choose(
                gating_output=scores,
                correction_bias=self._correction,
                topk_weights=weights,
                topk_ids=ids,
                num_expert_group=routing.n_group,
                topk_group=routing.topk_group,
                need_renorm=routing.renormalize,
                routed_scaling_factor=routing.scale,
            )


class AiterExperts:
    """`fused_moe`, which works out its inputs' scales itself, whatever the format's are."""

    def __init__(self, weights: ExpertWeights, gpu: Gpu) -> None:
        expert_layout.require_kernels(weights, gpu)
        moe_calls.FUSED_EXPERTS.find()  # before the weights are laid out for nothing
        weight, sizes = weights.down.weight, expert_layout.padded_sizes(weights)
        self._arguments = expert_layout.weight_arguments(weights, sizes, gpu)
        self._arguments |= _options(weights, sizes)
        if weights.elsewhere:
            held = [expert in weights.held for expert in range(weights.total)]
            # Newer releases take the last id for padding.
            mask = torch.tensor([*held, False], dtype=torch.int32, device=gpu.device)
            self._arguments["expert_mask"] = mask
        self._padding = sizes.hidden - weight.shape[1]
        self._fused = moe_calls.fused_experts_with(*self._arguments).find()
        self._takes_output = moe_calls.is_present(moe_calls.fused_experts_with("output"))
        if isinstance(weight, Quantised) and not weight.input_quant:
            os.environ.setdefault(MXFP8_FROM_TOKENS, _NEVER)  # the format rounds none
        self.own_rounding = _rounding(weights)
        self.token_counts = _token_counts(weights.max_tokens)

    def __call__(self, out: Tensor, x: Tensor, choice: ExpertChoice) -> None:
        if not x.shape[0]:
            return
        x = F.pad(x, (0, self._padding)) if self._padding else x.contiguous()
        fits = out.shape == x.shape and out.is_contiguous() and out.data_ptr() != x.data_ptr()
        mixed = self._fused(
            hidden_states=x,
            topk_weight=choice.weights.contiguous(),
            topk_ids=choice.ids.contiguous(),
            **self._arguments,
            **({"output": out} if self._takes_output and fits else {}),
        )
        if mixed.data_ptr() != out.data_ptr():
            out.copy_(mixed[:, : out.shape[1]])


def _options(weights: ExpertWeights, sizes: Sizes) -> dict[str, Any]:
    weight = weights.down.weight
    if not isinstance(weight, Quantised):
        return {}

    def member(enum: str, name: str) -> Any:  # a dry run may have no AITER to ask
        return name if weight.codes.is_meta else moe_calls.enum_member(enum, name)

    scaling = f"per_1x{weight.group}" if weight.group else "per_Token"
    options = {"quant_type": member("QuantType", scaling)}
    if weights.gating == SWIGLU:
        _, hidden, inner = weight.shape
        options["activation"] = member("ActivationType", "Swiglu")
        # It skips whole tiles of padding.
        options["hidden_pad"] = (sizes.hidden - hidden) // 128 * 128
        options["intermediate_pad"] = (sizes.inner - inner) // 128 * 128
        # A release without this keyword knows no other layout.
        if moe_calls.is_present(moe_calls.fused_experts_with("gate_mode")):
            options["gate_mode"] = "interleave"
    return options


def _rounding(weights: ExpertWeights) -> InputQuant | None:
    """The coarsest that its kernels give their inputs."""
    weight = weights.down.weight
    if not isinstance(weight, Quantised):
        return None
    if weights.gating != SWIGLU:
        return InputQuant(weight.element, weight.group)
    if not weight.input_quant and os.environ.get(MXFP8_FROM_TOKENS) == _NEVER:
        return None
    return InputQuant(Element.FP8, weight.group, power_of_two=True)


def _token_counts(max_tokens: int) -> list[int]:
    """AITER looks its kernels up by the next power of two. These are both ends of each range."""
    powers = [2**exponent for exponent in range(max_tokens.bit_length())]
    counts = {*powers, *(power + 1 for power in powers), max_tokens}
    return sorted(count for count in counts if count <= max_tokens)
