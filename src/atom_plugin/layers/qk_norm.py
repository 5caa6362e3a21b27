"""RMS norms of the queries and keys: of each head, or of all heads as one."""

import contextlib
import functools

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec
from atom_plugin.kernels.interface import Norm, QkNorm, Unsupported
from atom_plugin.layers.builder import Builder
from atom_plugin.weights.sharding import head_features


def qk_norm(q_norm: Norm, k_norm: Norm) -> QkNorm:
    def normalise(q: Tensor, k: Tensor) -> None:
        q_norm(q, q)
        k_norm(k, k)

    return normalise


def qk_norm_across_heads(build: Builder, name: str, spec: AttentionSpec, eps: float) -> QkNorm:
    """The heads lie on every rank, so the ranks exchange two numbers for each token."""
    tp_group, checkpoint = build.tp_group, build.checkpoint
    own_q, own_k = head_features(spec, tp_group)
    q_gain = checkpoint.view(f"{name}.q_norm.weight", spec.heads * spec.head_dim)[own_q]
    k_gain = checkpoint.view(f"{name}.k_norm.weight", spec.kv_heads * spec.head_dim)[own_k]
    gains = checkpoint.load(q_gain), checkpoint.load(k_gain)
    if tp_group.size == 1:
        return qk_norm(build.backend.norm(gains[0], eps), build.backend.norm(gains[1], eps))
    with contextlib.suppress(Unsupported):
        return build.backend.qk_norm_across_ranks(tp_group, *gains, eps)
    # torch's order of summing may depend on the batch. In fp64 that does not reach fp32's bits.
    wide = torch.float64 if build.backend.device.type == "cpu" else torch.float32

    def normalise(q: Tensor, k: Tensor) -> None:
        squares = torch.stack([x.to(wide).square().mean(1) for x in (q, k)], dim=1).float()
        scales = (tp_group.all_reduce(squares) / tp_group.size + eps).sqrt_().reciprocal_()
        for x, scale, gain in zip((q, k), scales.split(1, dim=1), gains, strict=True):
            torch.mul(x * scale, gain, out=x)

    return lambda q, k: build.backend.between_ops(functools.partial(normalise, q, k))
