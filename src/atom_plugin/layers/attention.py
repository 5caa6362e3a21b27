"""Grouped-query self-attention with rotary positions."""

import dataclasses
from collections.abc import Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec, KVCache
from atom_plugin.kernels.interface import Attention, CacheWriter, Plan
from atom_plugin.layers.builder import Builder
from atom_plugin.weights.sharding import head_shares

Kernel = TypeVar("Kernel", bound=CacheWriter)


class CachingLayer(Generic[Kernel]):
    """What a host sees of a layer that needs KV memory."""

    spec: AttentionSpec
    kernel: Kernel
    binding: tuple[KVCache, Plan] | None = None
    helpers: Sequence["CachingLayer"] = ()  # parts of it with a cache of their own

    @property
    def bound(self) -> tuple[KVCache, Plan]:
        if self.binding is None:
            raise RuntimeError("the model was run before its KV cache was bound")
        return self.binding


class SelfAttention(CachingLayer[Attention]):
    """It is given the whole model's `spec`, and keeps this rank's."""

    def __init__(
        self,
        build: Builder,
        name: str,
        hidden: int,
        spec: AttentionSpec,
        rotary: Tensor,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        out_scale: float = 1.0,
        head_norm_eps: float | None = None,  # given, each head of q and k is normalised
        sinks: bool = False,
    ) -> None:
        heads, kv_heads = head_shares(spec.heads, spec.kv_heads, build.ranks.rank, build.ranks.size)
        wholes = [count * spec.head_dim for count in (spec.heads, spec.kv_heads, spec.kv_heads)]
        owned = [
            slice(part.start * spec.head_dim, part.stop * spec.head_dim)
            for part in (heads, kv_heads, kv_heads)
        ]
        self._widths = [part.stop - part.start for part in owned]
        self.spec = dataclasses.replace(
            spec, heads=heads.stop - heads.start, kv_heads=kv_heads.stop - kv_heads.start
        )
        own_sinks = None
        if sinks:
            view = build.checkpoint.view(f"{name}.sinks", spec.heads)
            own_sinks = build.checkpoint.load(view[heads], torch.float32)
        self.kernel = build.backend.attention(self.spec, own_sinks)
        self._rotary = rotary
        parts = (
            build.projection(f"{name}.{part}_proj", whole, hidden, qkv_bias, rows)
            for part, whole, rows in zip("qkv", wholes, owned, strict=True)
        )
        self._project_in = build.side_by_side(*parts)
        self._head_norms = [
            build.norm(f"{name}.{part}_norm", spec.head_dim, head_norm_eps)
            for part in "qk"
            if head_norm_eps is not None
        ]
        self._project_out = build.backend.linear(
            build.partial_projection(
                f"{name}.o_proj", hidden, wholes[0], out_bias, owned[0], out_scale
            )
        )
        self._qkv = build.buffer("qkv", sum(self._widths))
        self._attended = build.buffer("attended", self._widths[0])

    def __call__(self, out: Tensor, x: Tensor) -> None:
        qkv, attended = self._qkv[: len(x)], self._attended[: len(x)]
        q, k, v = qkv.split(self._widths, dim=1)
        self._project_in(qkv, x)
        for norm, heads in zip(self._head_norms, (q, k), strict=False):
            norm(heads, heads)
        self.kernel.rotate_and_cache(q, k, v, self._rotary, *self.bound)
        self.kernel.run(attended, q, *self.bound)
        self._project_out(out, attended)
