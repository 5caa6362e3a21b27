"""The Triton back end's factories."""

import functools

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from atom_plugin.contract import AttentionSpec, DeltaNetSpec
from atom_plugin.kernels import interface
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import (
    SILU,
    DeltaNetWeights,
    ExpertWeights,
    Gating,
    LoraSpec,
    Projection,
    Routing,
)
from atom_plugin.kernels.triton import dense_kernels as kernels
from atom_plugin.kernels.triton.attention import TritonAttention
from atom_plugin.kernels.triton.delta_net import TritonDeltaNet
from atom_plugin.kernels.triton.indexer import TritonIndexer
from atom_plugin.kernels.triton.latent import TritonLatentAttention
from atom_plugin.kernels.triton.lora import TritonLora
from atom_plugin.kernels.triton.matrix import Matrix, round_rows
from atom_plugin.kernels.triton.moe import TritonExperts, TritonRouter, biases_of
from atom_plugin.kernels.triton.sampler import BatchedSampler
from atom_plugin.quantised import Quantised, Weight, combine

_ELEMENTS = 2048  # what one program of a row-wise kernel takes, where rows are shorter than this
_WIDEST_NORM = 32768  # a row stays in registers


class TritonBackend(interface.Backend):
    name = "triton"

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.device, self.isa = gpu.device, gpu.arch

    def norm(
        self, weight: Tensor, eps: float, bias: Tensor | None = None, weight_offset: float = 0.0
    ) -> interface.Norm:
        weight, width = weight.to(self.device).contiguous(), len(weight)
        bias = None if bias is None else bias.to(self.device).contiguous()
        if width > _WIDEST_NORM:
            raise interface.Unsupported(f"rows of {width} exceed {_WIDEST_NORM} features")
        columns = next_power_of_2(width)
        rows = max(1, _ELEMENTS // columns)

        def norm(out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
            strides = out.stride(0), x.stride(0), 0 if residual is None else residual.stride(0)
            heads = x.shape[1] // width
            kernels.add_norm[(cdiv(x.shape[0] * heads, rows),)](
                out,
                x,
                residual,
                weight,
                bias,
                x.shape[0],
                *strides,
                eps,
                WEIGHT_OFFSET=weight_offset,
                HEADS=heads,
                WIDTH=width,
                ROWS=rows,
                COLUMNS=columns,
                num_warps=min(16, max(4, columns // 1024)),
            )

        return norm

    def linear(self, projection: Projection) -> interface.Linear:
        bias = None if projection.bias is None else projection.bias.to(self.device)
        if isinstance(projection.weight, Quantised):
            matrix = Matrix(projection.weight, self._gpu)
            return functools.partial(matrix.project, bias=bias, scale=projection.scale)
        weight, scale = projection.weight.to(self.device).t(), projection.scale

        def linear(out: Tensor, x: Tensor) -> None:
            if bias is None:  # a beta of 0 ignores what `out` holds
                out.addmm_(x, weight, beta=0, alpha=scale)
            else:
                torch.addmm(bias, x, weight, beta=scale, alpha=scale, out=out)

        return linear

    def gated_linear(
        self, gate: Projection, up: Projection, gating: Gating = SILU
    ) -> interface.Linear:
        project, width = self.linear(side_by_side(gate, up)), len(gate.weight)
        return self.gated(project, width, gating)

    def gated(
        self, project: interface.Linear, width: int, gating: Gating = SILU
    ) -> interface.Linear:
        """`project` gives the gate, and then what it gates."""
        activate = _activation(width, gating)

        def gated_linear(out: Tensor, x: Tensor) -> None:
            both = x.new_empty((x.shape[0], 2 * width))
            project(both, x)
            activate(out, both)

        return gated_linear

    def activation(self, dtype: torch.dtype, width: int, gating: Gating) -> interface.Linear:
        return _activation(width, gating)

    def lora(self, spec: LoraSpec) -> interface.Lora:
        return TritonLora(spec, self.device)

    def input_rounding(self, like: Quantised) -> interface.Linear:
        input_quant, scale = like.input_quant, like.input_scale
        assert input_quant
        static_scale = None if scale is None else scale.to(self.device)

        def input_rounding(out: Tensor, x: Tensor) -> None:
            if len(x):
                round_rows(out, x, input_quant, static_scale)

        return input_rounding

    def head_linear(self, weight: Tensor) -> interface.Linear:
        transposed = weight.to(self.device).mT

        def head_linear(out: Tensor, x: Tensor) -> None:
            torch.bmm(x.transpose(0, 1), transposed, out=out.transpose(0, 1))

        return head_linear

    def router(self, projection: Projection, routing: Routing) -> interface.Router:
        return TritonRouter(self.vocabulary(projection.weight), projection.bias, routing, self._gpu)

    def experts(self, weights: ExpertWeights) -> interface.Experts:
        return TritonExperts(weights, self._gpu)

    def vocabulary(
        self, table: Weight, logit_scale: float = 1.0, soft_cap: float | None = None
    ) -> interface.Vocabulary:
        return _Vocabulary(Matrix(table, self._gpu), logit_scale, soft_cap)

    def attention(self, spec: AttentionSpec, sinks: Tensor | None = None) -> interface.Attention:
        if spec.latent is not None and sinks is None and not spec.soft_cap:
            return TritonLatentAttention(spec, self._gpu)
        return TritonAttention(spec, self._gpu, sinks=sinks)

    def indexer(self, spec: AttentionSpec) -> interface.Indexer:
        return TritonIndexer(spec, self._gpu)

    def delta_net(self, spec: DeltaNetSpec, weights: DeltaNetWeights) -> interface.DeltaNet:
        return TritonDeltaNet(spec, weights, self._gpu)

    def sigmoid_gate(self, dtype: torch.dtype, width: int, gates: int) -> interface.SigmoidGate:
        columns = min(_ELEMENTS, next_power_of_2(width))

        def sigmoid_gate(x: Tensor, gate: Tensor) -> None:
            kernels.sigmoid_gate[len(x), cdiv(width, columns)](
                x, gate, x.stride(0), gate.stride(0), GATES=gates, WIDTH=width, COLUMNS=columns
            )

        return sigmoid_gate

    def multi_axis_rope(
        self, spec: AttentionSpec, cos_sin: Tensor, axes: Tensor
    ) -> interface.MultiAxisRope:
        cos_sin, axes = cos_sin.to(self.device).contiguous(), axes.to(self.device)

        def multi_axis_rope(q: Tensor, k: Tensor, positions: Tensor) -> None:
            for x, heads in ((q, spec.heads), (k, spec.kv_heads)):
                kernels.rotate_by_axis[(len(x),)](
                    x,
                    x.stride(0),
                    positions,
                    positions.stride(0),
                    cos_sin,
                    axes,
                    HEADS=heads,
                    HEAD_DIM=spec.head_dim,
                    PAIRS=len(axes),
                    ROWS=next_power_of_2(heads),
                    COLUMNS=next_power_of_2(len(axes)),
                )

        return multi_axis_rope

    def sampler(self) -> interface.Sampler:
        return BatchedSampler()


def side_by_side(gate: Projection, up: Projection) -> Projection:
    """Both halves of a gated projection as one GEMM."""
    biased = gate.bias is not None or up.bias is not None
    bias = torch.cat(biases_of(gate, up)) if biased else None
    return Projection(combine([gate.weight, up.weight], torch.cat), bias)


class _Vocabulary:
    def __init__(self, table: Matrix, scale: float, soft_cap: float | None) -> None:
        self._table, self._scale, self._soft_cap = table, scale, soft_cap

    def embed(self, out: Tensor, token_ids: Tensor) -> None:
        table = self._table.weight
        if isinstance(table, Quantised):
            out.copy_(table[token_ids].dense())
        else:
            torch.index_select(table, 0, token_ids, out=out)

    def logits(self, out: Tensor, x: Tensor) -> None:
        self._table.project(out, x, scale=self._scale, soft_cap=self._soft_cap)


def _activation(width: int, gating: Gating) -> interface.Linear:
    if gating != Gating(gating.slope, cubic=gating.cubic):
        raise interface.Unsupported("only experts have a clamp or an offset")
    columns = min(_ELEMENTS, next_power_of_2(width))
    rows = _ELEMENTS // columns

    def activation(out: Tensor, x: Tensor) -> None:
        tokens = x.shape[0]
        kernels.gate_and_mul[cdiv(tokens, rows), cdiv(width, columns)](
            out,
            x,
            tokens,
            out.stride(0),
            SLOPE=gating.slope,
            CUBIC=gating.cubic,
            WIDTH=width,
            ROWS=rows,
            COLUMNS=columns,
        )

    return activation
