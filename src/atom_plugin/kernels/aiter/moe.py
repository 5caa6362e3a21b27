"""AITER's routing and fused experts, which it has only for Instinct GPUs and 16-bit dtypes."""

from typing import Any

import torch
from torch import Tensor

from atom_plugin.kernels.aiter.calls import moe as moe_calls
from atom_plugin.kernels.aiter.quantised import BLOCK, in_hardware_format, on_fp4_grid
from atom_plugin.kernels.aiter.shuffle import shuffled_scales, shuffled_weight
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import (
    SILU,
    ExpertChoice,
    ExpertWeights,
    Projection,
    Routing,
    Unsupported,
)
from atom_plugin.kernels.triton.backend import TritonBackend
from atom_plugin.quantised import Element, Quantised, alike, combine

_TILE = 128  # the fused kernels have no tail handling


class AiterRouter:
    def __init__(self, projection: Projection, routing: Routing, gpu: Gpu) -> None:
        count, bias = len(projection.weight), routing.correction_bias
        if projection.bias is not None:
            raise Unsupported("no routing with biased scores")
        if bias is None and (routing.n_group > 1 or count.bit_count() != 1):
            raise Unsupported("its softmax routing takes a power of two of experts, in one group")
        self._choose = (
            moe_calls.SOFTMAX_ROUTING if bias is None else moe_calls.SIGMOID_ROUTING
        ).find()
        self._table = TritonBackend(gpu).vocabulary(projection.weight)  # for scores in fp32
        self._routing, self._bias = routing, None if bias is None else bias.to(gpu.device)
        self._shared = torch.arange(count, count + routing.shared, device=gpu.device)

    def __call__(self, choice: ExpertChoice, x: Tensor) -> None:
        if not x.shape[0]:
            return
        routing, chosen = self._routing, self._routing.top_k
        self._table.logits(choice.scores, x)
        scores = choice.scores.contiguous()
        ids, weights = (each[:, :chosen].contiguous() for each in (choice.ids, choice.weights))
        if self._bias is None:
            self._choose(
                topk_weights=weights,
                topk_indices=ids,
                token_expert_indices=torch.empty_like(ids),
                gating_output=scores,
                need_renorm=routing.renormalize,
            )
            if routing.scale != 1:
                weights *= routing.scale
        else:
            self._choose(
                gating_output=scores,
                correction_bias=self._bias,
                topk_weights=weights,
                topk_ids=ids,
                num_expert_group=routing.n_group,
                topk_group=routing.topk_group,
                need_renorm=routing.renormalize,
                routed_scaling_factor=routing.scale,
            )
        # AITER does not say which experts a NaN row gets.
        torch.clamp(ids, 0, scores.shape[1] - 1, out=choice.ids[:, :chosen])
        choice.weights[:, :chosen].copy_(weights)  # nothing, when they are one tensor
        if routing.shared:
            choice.ids[:, chosen:] = self._shared
            choice.weights[:, chosen:] = 1


class AiterExperts:
    def __init__(self, weights: ExpertWeights, gpu: Gpu) -> None:
        parts = gate, up, down = weights.gate, weights.up, weights.down
        if weights.gating != SILU or any(part.bias is not None for part in parts):
            raise Unsupported("its experts have no bias and no clamp")
        if any(size % _TILE for size in down.weight.shape[1:]):
            raise Unsupported(f"its experts' sizes are multiples of {_TILE}")
        both: list[Any] = [
            combine([gate.weight, up.weight], lambda halves: torch.cat(list(halves), dim=1)),
            down.weight,
        ]
        if not alike(*both):
            raise Unsupported("both halves of its experts are in one format")
        self._fused = moe_calls.FUSED_EXPERTS.find()
        self._quantisation: dict[str, Any] = {}
        if isinstance(down.weight, Quantised):
            moe_calls.QUANTISED_EXPERTS.find()
            self._quantisation["quant_type"] = _quantisation_type(down.weight)
            for index, name in enumerate(("w1_scale", "w2_scale")):
                both[index], self._quantisation[name] = _for_experts(both[index], gpu)
        self._gate_up, self._down = (shuffled_weight(each.to(gpu.device)) for each in both)

    def __call__(self, out: Tensor, x: Tensor, choice: ExpertChoice) -> None:
        if x.shape[0]:
            mixed = self._fused(
                hidden_states=(
                    on_fp4_grid(x) if self._down.dtype == torch.float4_e2m1fn_x2 else x.contiguous()
                ),
                w1=self._gate_up,
                w2=self._down,
                topk_weight=choice.weights.contiguous(),
                topk_ids=choice.ids.contiguous(),
                **self._quantisation,
            )
            out.copy_(mixed)


def _quantisation_type(weight: Quantised) -> Any:
    if weight.input_scales is not None or (weight.input_quant and weight.input_quant.power_of_two):
        raise Unsupported("its experts work out their inputs' scales themselves")
    if weight.element is Element.INT8:
        raise Unsupported("its experts round to INT8 otherwise than the format does")
    return moe_calls.quantisation_type(f"per_1x{weight.group}" if weight.group else "per_Token")


def _for_experts(weight: Quantised, gpu: Gpu) -> tuple[Tensor, Tensor]:
    codes, scales = in_hardware_format(weight, gpu)
    if weight.element is Element.FP4:
        if weight.shape[-1] % 256:
            raise Unsupported("its MXFP4 experts' sizes are multiples of 256")
        return codes.view(torch.float4_e2m1fn_x2), shuffled_scales(scales.flatten(0, 1))
    if weight.group:
        blocks = scales.unflatten(1, (-1, BLOCK))
        if (blocks != blocks[:, :, :1]).any():
            raise Unsupported(f"its experts' scales are for blocks of {BLOCK} outputs")
        scales = blocks[:, :, 0].contiguous()
    return codes, scales
