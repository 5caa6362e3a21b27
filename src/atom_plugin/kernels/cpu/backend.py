"""The `cpu` back end: each op checks its tensors, and hands their addresses to the library."""

import functools
import os
from collections.abc import Callable

import torch
from torch import Tensor

from atom_plugin import machine, topology
from atom_plugin.contract import AttentionSpec, DeltaNetSpec, TensorParallelGroup
from atom_plugin.kernels import interface
from atom_plugin.kernels.cpu import abi, elementwise
from atom_plugin.kernels.cpu.attention import Attention
from atom_plugin.kernels.cpu.delta_net import DeltaNet
from atom_plugin.kernels.cpu.library import Library
from atom_plugin.kernels.cpu.lora import Lora
from atom_plugin.kernels.cpu.memory import Arena
from atom_plugin.kernels.cpu.moe import Experts, Router
from atom_plugin.kernels.cpu.packed import Packed
from atom_plugin.kernels.cpu.placement import Placement
from atom_plugin.kernels.cpu.ranks import SharedMemoryGroup
from atom_plugin.kernels.cpu.rope import MultiAxisRope
from atom_plugin.kernels.cpu.sampler import Sampler
from atom_plugin.kernels.interface import (
    SILU,
    DeltaNetWeights,
    ExpertWeights,
    Gating,
    LoraSpec,
    Projection,
    Routing,
    Unsupported,
)
from atom_plugin.quantised import Quantised, Weight, identity_like


class CpuBackend(interface.Backend):
    name = "cpu"
    device = torch.device("cpu")

    def __init__(self, isa: str | None = None, library_path: str | None = None) -> None:
        self.library = Library(isa, machine.usable_cores(), library_path)
        self.isa = self.library.isa
        self.nodes = topology.nodes_of(os.sched_getaffinity(0))
        placement = Placement(self.library, self.nodes)
        self._arena = Arena(placement.near_readers)
        self._experts_arena = Arena(placement.interleave)

    def norm(
        self, weight: Tensor, eps: float, bias: Tensor | None = None, weight_offset: float = 0.0
    ) -> interface.Norm:
        weight = weight.contiguous()
        dtype, width = abi.supported(weight.dtype), len(weight)
        bias = None if bias is None else bias.contiguous()

        def norm(out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
            tokens, heads = x.shape[0], max(x.shape[-1] // width, 1)

            def rows(name: str, tensor: Tensor | None) -> abi.Rows:
                return abi.rows(name, tensor, dtype, tokens, heads * width)

            self.library.call(
                abi.Norm(
                    dtype=abi.DTYPES[dtype],
                    tokens=tokens,
                    heads=heads,
                    width=width,
                    weight=abi.pointer("weight", weight, dtype, width),
                    bias=None if bias is None else abi.pointer("bias", bias, dtype, width),
                    eps=eps,
                    weight_offset=weight_offset,
                    x=rows("x", x),
                    residual=rows("residual", residual),
                    out=rows("out", out),
                )
            )

        return norm

    def linear(self, projection: Projection) -> interface.Linear:
        return Packed(self.library, self._arena, projection)

    def gated_linear(
        self, gate: Projection, up: Projection, gating: Gating = SILU
    ) -> interface.Linear:
        return Packed(self.library, self._arena, gate, up, gating=gating)

    def updated_gated_linear(
        self, gate: Projection, up: Projection, gating: Gating
    ) -> interface.UpdatedGatedLinear:
        return Packed(self.library, self._arena, gate, up, gating=gating).with_updates

    def lora(self, spec: LoraSpec) -> interface.Lora:
        return Lora(self.library, spec)

    def input_rounding(self, like: Quantised) -> interface.Linear:
        return self.linear(Projection(identity_like(like)))

    def head_linear(self, weight: Tensor) -> interface.Linear:
        return Packed(self.library, self._arena, Projection(weight)).by_head

    def router(self, projection: Projection, routing: Routing) -> interface.Router:
        return Router(self.library, self._arena, projection, routing)

    def experts(self, weights: ExpertWeights) -> interface.Experts:
        return Experts(self.library, self._experts_arena, weights)

    def vocabulary(
        self, table: Weight, logit_scale: float = 1.0, soft_cap: float | None = None
    ) -> interface.Vocabulary:
        return Packed(
            self.library, self._arena, Projection(table, scale=logit_scale), soft_cap=soft_cap
        )

    def attention(self, spec: AttentionSpec, sinks: Tensor | None = None) -> interface.Attention:
        return Attention(self.library, spec, sinks)

    def indexer(self, spec: AttentionSpec) -> interface.Indexer:
        if spec.heads > abi.MAX_INDEX_HEADS:
            raise Unsupported(f"the cpu back end takes up to {abi.MAX_INDEX_HEADS} indexer heads")
        return Attention(self.library, spec, None)

    def delta_net(self, spec: DeltaNetSpec, weights: DeltaNetWeights) -> interface.DeltaNet:
        return DeltaNet(self.library, spec, weights)

    def sigmoid_gate(self, dtype: torch.dtype, width: int, gates: int) -> interface.SigmoidGate:
        return lambda x, gate: self.library.call(elementwise.sigmoid_gate(x, gate))

    def multi_axis_rope(
        self, spec: AttentionSpec, cos_sin: Tensor, axes: Tensor
    ) -> interface.MultiAxisRope:
        return MultiAxisRope(self.library, spec, cos_sin, axes)

    def sampler(self) -> interface.Sampler:
        return Sampler(self.library)

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        return self.library.record(step)

    def between_ops(self, call: Callable[[], object]) -> None:
        self.library.between_ops(call)

    def all_reduce(self, tp_group: TensorParallelGroup, x: Tensor) -> Tensor:
        if isinstance(tp_group, SharedMemoryGroup):
            return tp_group.all_reduce(x)
        self.between_ops(functools.partial(tp_group.all_reduce, x))
        return x

    def qk_norm_across_ranks(
        self, tp_group: TensorParallelGroup, q_gain: Tensor, k_gain: Tensor, eps: float
    ) -> interface.QkNorm:
        if not isinstance(tp_group, SharedMemoryGroup):
            raise Unsupported("the ranks share no memory")
        return tp_group.qk_norm(q_gain, k_gain, eps)

    def embed_part(
        self, out: Tensor, token_ids: Tensor, table: interface.Vocabulary, held: range, total: int
    ) -> None:
        assert isinstance(table, Packed)
        table.embed_part(out, token_ids, held.start, total)

    def copy(self, out: Tensor, x: Tensor) -> None:
        self.library.call(elementwise.copy(out, x, adds=False))

    def add(self, out: Tensor, x: Tensor) -> None:
        self.library.call(elementwise.copy(out, x, adds=True))

    def scale_by_position(self, x: Tensor, scales: Tensor, plan: interface.Plan) -> None:
        self.library.call(elementwise.scale_by_position(x, scales, plan))
