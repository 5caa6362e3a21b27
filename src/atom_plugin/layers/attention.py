"""Grouped-query attention (GQA) with rotary position embeddings (RoPE)."""

import dataclasses

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec
from atom_plugin.kernels.interface import QkNorm
from atom_plugin.layers.builder import Builder
from atom_plugin.layers.state import PagedKV
from atom_plugin.weights.sharding import head_features


class GroupedQueryAttention:
    """It is given the whole model's `spec`, and runs this rank's heads."""

    def __init__(
        self,
        build: Builder,
        name: str,
        hidden_size: int,
        spec: AttentionSpec,
        cos_sin: Tensor,
        *,
        qkv_bias: bool = False,
        o_bias: bool = False,
        o_scale: float = 1.0,
        qk_norm: QkNorm | None = None,
        query_scales: Tensor | None = None,  # fp32 [positions, 1], applied after RoPE
        sinks: bool = False,
        input_size: int | None = None,  # where it is not `hidden_size`
    ) -> None:
        own_q, own_kv = head_features(spec, build.tp_group)
        q_size, kv_size = own_q.stop - own_q.start, own_kv.stop - own_kv.start
        own_spec = dataclasses.replace(
            spec, heads=q_size // spec.head_dim, kv_heads=kv_size // spec.head_dim
        )
        own_sinks = None
        if sinks:
            by_rank = build.checkpoint.view(f"{name}.sinks", spec.heads).split(own_spec.heads)
            own_sinks = build.checkpoint.load(by_rank[build.tp_group.rank], torch.float32)
        self._kv = PagedKV(own_spec, build.backend.attention(own_spec, own_sinks))
        self.state = {name: self._kv}

        all_q, all_kv = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        inputs = input_size or hidden_size
        self.input_proj = build.merged_linear(
            build.column_parallel(f"{name}.q_proj", all_q, inputs, qkv_bias, own_q),
            build.column_parallel(f"{name}.k_proj", all_kv, inputs, qkv_bias, own_kv),
            build.column_parallel(f"{name}.v_proj", all_kv, inputs, qkv_bias, own_kv),
        )
        self._o_proj = build.row_parallel(
            f"{name}.o_proj", hidden_size, all_q, o_bias, own_q, o_scale
        )
        self._cos_sin, self._qk_norm, self._query_scales = cos_sin, qk_norm, query_scales
        self._backend, self._sizes = build.backend, [q_size, kv_size, kv_size]
        self._qkv = build.buffer("qkv", sum(self._sizes))
        self._attended = build.buffer("attended", q_size)

    def __call__(self, out: Tensor, x: Tensor) -> None:
        qkv, attended = self._qkv[: len(x)], self._attended[: len(x)]
        q, k, v = qkv.split(self._sizes, dim=1)
        cache, plan = self._kv.binding
        self.input_proj(qkv, x)
        if self._qk_norm:
            self._qk_norm(q, k)
        self._kv.kernel.rotate_and_cache(q, k, v, self._cos_sin, cache, plan)
        if self._query_scales is not None:
            self._backend.scale_by_position(q, self._query_scales, plan)
        self._kv.kernel.run(attended, q, cache, plan)
        self._o_proj(out, attended)
