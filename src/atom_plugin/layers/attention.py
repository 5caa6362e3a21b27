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
        output_gate: bool = False,  # In q_proj, each head's query is followed by its gate.
        rope_axes: list[int] | None = None,  # as for `Backend.multi_axis_rope`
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
        q_rows: slice | list[int]
        q_outputs, q_rows = all_q, own_q
        if output_gate:
            q_outputs, q_rows = 2 * all_q, _queries_then_gates(own_q, spec.head_dim)
        self.input_proj = build.merged_linear(
            build.column_parallel(f"{name}.q_proj", q_outputs, inputs, qkv_bias, q_rows),
            build.column_parallel(f"{name}.k_proj", all_kv, inputs, qkv_bias, own_kv),
            build.column_parallel(f"{name}.v_proj", all_kv, inputs, qkv_bias, own_kv),
        )
        self._o_proj = build.row_parallel(
            f"{name}.o_proj", hidden_size, all_q, o_bias, own_q, o_scale
        )
        self._cos_sin, self._qk_norm, self._query_scales = cos_sin, qk_norm, query_scales
        self._backend = backend = build.backend
        self._gate = backend.sigmoid_gate(build.dtype, q_size, q_size) if output_gate else None
        self._rope = None
        if rope_axes:
            axes = torch.tensor(rope_axes, dtype=torch.int32, device="cpu")
            self._rope = backend.multi_axis_rope(own_spec, cos_sin, axes)
            self._positions = build.positions_by_axis()
        self._sizes = [q_size, q_size if output_gate else 0, kv_size, kv_size]
        self._qkv = build.buffer("qkv", sum(self._sizes))
        self._attended = build.buffer("attended", q_size)

    def __call__(self, out: Tensor, x: Tensor) -> None:
        qkv, attended = self._qkv[: len(x)], self._attended[: len(x)]
        q, gate, k, v = qkv.split(self._sizes, dim=1)
        cache, plan = self._kv.binding
        self.input_proj(qkv, x)
        if self._qk_norm:
            self._qk_norm(q, k)
        if self._rope:
            self._rope(q, k, self._positions[: len(x)])
        self._kv.kernel.rotate_and_cache(
            q, k, v, None if self._rope else self._cos_sin, cache, plan
        )
        if self._query_scales is not None:
            self._backend.scale_by_position(q, self._query_scales, plan)
        self._kv.kernel.run(attended, q, cache, plan)
        if self._gate:
            self._gate(attended, gate)
        self._o_proj(out, attended)


def _queries_then_gates(features: slice, head_dim: int) -> list[int]:
    queries = [i + i // head_dim * head_dim for i in range(features.start, features.stop)]
    return queries + [row + head_dim for row in queries]
