"""Torch code for the HIP kernels that feed AITER's expert assembly, after their source."""

import torch


def _sort(
    topk_ids,
    topk_weights,
    sorted_token_ids,
    sorted_weights,
    sorted_expert_ids,
    num_valid_ids,
    moe_buf,
    unit_size,
    **others,
):
    """Each expert's tokens fill whole tiles. An id has the token, and its slot in the top byte."""
    (tokens, slots), end = topk_ids.shape, 0
    for expert in topk_ids.unique().tolist():
        token, slot = (topk_ids == expert).nonzero(as_tuple=True)
        start, end = end, end + len(token) + -len(token) % unit_size
        sorted_token_ids[start:end], sorted_weights[start:end] = slots << 24 | tokens, 0
        sorted_token_ids[start : start + len(token)] = slot << 24 | token
        sorted_weights[start : start + len(token)] = topk_weights[token, slot]
        sorted_expert_ids[start // unit_size : end // unit_size] = expert
    num_valid_ids.copy_(torch.tensor([end, tokens]))
    moe_buf.zero_()


def _quantise(out, input, scales, shuffle_scale, **others):
    """Each row of `input` is a group. Shuffled, the scales are by group and then by token."""
    highest = torch.finfo(out.dtype).max
    found = input.float().abs().amax(-1, keepdim=True).clamp(min=1e-10) / highest
    out.copy_((input / found).clamp(-highest, highest).view(out.shape))
    found = found.view(len(out), -1)
    scales.view(-1).copy_((found.T if shuffle_scale else found).flatten())


STAND_INS = {
    "moe_sorting_opus_get_workspace_size": lambda **sizes: 0,
    "moe_sorting_opus_fwd": _sort,
    "dynamic_per_token_scaled_quant": _quantise,
}
