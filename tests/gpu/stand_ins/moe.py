import torch

from atom_plugin.kernels.aiter.calls import moe as moe_calls
from atom_plugin.kernels.interface import ExpertChoice, ExpertWeights, Projection, Routing
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.quantised import Element, InputQuant, Quantised
from tests.gpu.stand_ins import require_dense_16_bit
from tests.gpu.stand_ins.shuffle import unshuffled_scales


def _coded(codes, scales, quant_type):
    group = {"per_Token": None, "per_1x32": 32, "per_1x128": 128}[quant_type.name]
    element = Element.FP4 if codes.dtype == torch.float4_e2m1fn_x2 else Element.FP8
    if element is Element.FP4:
        assert scales.dtype == torch.float8_e8m0fnu
        scales = unshuffled_scales(scales).unflatten(0, codes.shape[:2])
    else:
        scales = scales.repeat_interleave(group or 1, dim=1)
    if codes.dtype == torch.float8_e4m3fnuz:
        codes, scales = (codes.float() * 2).to(torch.float8_e4m3fn), scales / 2
    input_quant = InputQuant(element, group)
    return Quantised(element, codes.view(torch.uint8), scales, group, torch.bfloat16, input_quant)


def _choose(weights, ids, scores, routing):
    assert all(x.is_contiguous() for x in (weights, ids, scores)) and ids.dtype == torch.int32
    identity = Projection(torch.eye(scores.shape[1]))
    ReferenceBackend().router(identity, routing)(ExpertChoice(scores, ids, weights), scores)


def _softmax_routing(topk_weights, topk_indices, token_expert_indices, gating_output, need_renorm):
    assert token_expert_indices.shape == topk_indices.shape
    _choose(topk_weights, topk_indices, gating_output, Routing(topk_indices.shape[1], need_renorm))


def _sigmoid_routing(gating_output, correction_bias, topk_weights, topk_ids, **how):
    assert correction_bias.dtype == gating_output.dtype
    weighing = how["need_renorm"], how["routed_scaling_factor"], correction_bias
    routing = Routing(topk_ids.shape[1], *weighing, how["num_expert_group"], how["topk_group"])
    _choose(topk_weights, topk_ids, gating_output, routing)


def _fused_experts(hidden_states, w1, w2, topk_weight, topk_ids, quant_type=None, **scales):
    """w1 is each expert's gate, then its up projection. Both come through AITER's own shuffle."""
    require_dense_16_bit(hidden_states, *(() if quant_type else (w1, w2)))
    assert (topk_weight.dtype, topk_ids.dtype) == (torch.float32, torch.int32)

    def plain(w, name):
        assert w.is_shuffled
        tiles = w.view(torch.uint8).view(len(w), w.shape[1] // 16, -1, 16, 16)
        w = tiles.transpose(2, 3).reshape(*w.shape[:2], -1).view(w.dtype)
        return _coded(w, scales[name], quant_type) if quant_type else w

    both, inner = plain(w1, "w1_scale"), w1.shape[1] // 2
    parts = both[:, :inner], both[:, inner:], plain(w2, "w2_scale")
    weights = ExpertWeights(*map(Projection, parts))
    out = torch.empty_like(hidden_states)
    ReferenceBackend().experts(weights)(
        out, hidden_states, ExpertChoice(None, topk_ids, topk_weight)
    )
    return out


STAND_INS = {
    moe_calls.SOFTMAX_ROUTING: _softmax_routing,
    moe_calls.SIGMOID_ROUTING: _sigmoid_routing,
    moe_calls.FUSED_EXPERTS: _fused_experts,
}
