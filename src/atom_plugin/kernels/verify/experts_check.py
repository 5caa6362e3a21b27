"""The self-check of a layer's experts."""

import statistics

import torch

from atom_plugin.kernels import interface
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import ExpertChoice, ExpertWeights
from atom_plugin.kernels.verify.measure import REFERENCE, ROWS, excess, mapped, normal
from atom_plugin.quantised import Quantised


def experts(op: interface.Experts, gpu: Gpu, weights: ExpertWeights) -> float:
    # The CPU would be slow over them all, so it gets the first, a middle one and the last.
    count, hidden, _ = weights.down.weight.shape
    tried = torch.tensor(sorted({0, count // 2, count - 1}))
    reference = REFERENCE.experts(mapped(weights, lambda x: x[tried.to(x.device)].cpu()))
    x = normal(weights.down.weight.dtype, ROWS[-1], hidden)
    ids = normal(torch.float32, len(x), len(tried)).argsort()[:, :2]
    shares = normal(torch.float32, *ids.shape).softmax(-1)
    wanted = torch.empty_like(x)
    reference(wanted, x, ExpertChoice(shares, ids, shares))
    found = [torch.zeros_like(x[:rows], device=gpu.device) for rows in ROWS]
    for out in found:
        parts = x, shares, tried[ids].int(), shares
        rows, *choice = (part[: len(out)].to(gpu.device) for part in parts)
        op(out, rows, ExpertChoice(*choice))
    down = weights.down.weight
    if isinstance(down, Quantised) and down.input_quant:
        # An input that falls a hair the other side of a step moves its token by far more than
        # 16 bits do. That is rare, whereas a wrong kernel moves them all.
        pairs = zip(torch.cat(found), torch.cat([wanted[:rows] for rows in ROWS]), strict=True)
        return statistics.median(excess([a], [b], torch.bfloat16) for a, b in pairs)
    return excess(found, [wanted[:rows] for rows in ROWS], x.dtype)
