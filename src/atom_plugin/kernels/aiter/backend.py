"""The AITER back end's factories. Selection takes what they do not cover to Triton."""

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec
from atom_plugin.kernels import interface
from atom_plugin.kernels.aiter import calls
from atom_plugin.kernels.aiter.attention import AiterAttention
from atom_plugin.kernels.aiter.calls import dense as dense_calls
from atom_plugin.kernels.aiter.indexer import AiterIndexer
from atom_plugin.kernels.aiter.latent import AiterLatentAttention
from atom_plugin.kernels.aiter.linear import SiluGated, linear_for
from atom_plugin.kernels.aiter.moe import AiterExperts, AiterRouter
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import (
    SILU,
    ExpertWeights,
    Gating,
    Projection,
    Routing,
    Unsupported,
)
from atom_plugin.kernels.triton.backend import TritonBackend, side_by_side

_WIDEST_QUANTISING_NORM = 16384


class AiterBackend(interface.Backend):
    name = "aiter"

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.device, self.isa = gpu.device, gpu.arch

    def norm(
        self, weight: Tensor, eps: float, bias: Tensor | None = None, weight_offset: float = 0.0
    ) -> interface.Norm:
        if bias is not None or weight_offset:
            raise Unsupported("only its plain RMS norm is used")
        native = calls.has_native_kernels(self.isa, weight.dtype)
        add_norm = (dense_calls.ADD_NORM if native else dense_calls.TRITON_ADD_NORM).find()
        weight = weight.to(self.device).contiguous()
        ours = TritonBackend(self._gpu).norm(weight, eps)

        def norm(out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
            # AITER's plain norm cannot write in place, and its fused one assumes shared strides.
            if residual is None or x.shape[1] != len(weight) or not _dense(out, x, residual):
                ours(out, x, residual)
            else:
                add_norm(
                    out=out,
                    input=x,
                    residual_in=residual,
                    residual_out=residual,
                    weight=weight,
                    epsilon=eps,
                )

        return norm

    def quantising_norm(
        self, linear: interface.Linear, weight: Tensor, eps: float
    ) -> interface.Norm:
        quantiser = getattr(linear, "quantiser", None)
        if quantiser is None:
            return self.norm(weight, eps)
        if len(weight) > _WIDEST_QUANTISING_NORM:
            raise Unsupported(f"rows of {len(weight)} do not fit in registers")
        return quantiser.norm(weight.to(self.device).contiguous(), eps)

    def linear(self, projection: Projection) -> interface.Linear:
        _require_native(self.isa, projection.weight.dtype)
        return linear_for(projection, self._gpu)

    def gated_linear(
        self, gate: Projection, up: Projection, gating: Gating = SILU
    ) -> interface.Linear:
        _require_native(self.isa, gate.weight.dtype)
        if gating != SILU:
            raise Unsupported("only its SiLU gate is used")
        return SiluGated(linear_for(side_by_side(gate, up), self._gpu))

    def router(self, projection: Projection, routing: Routing) -> interface.Router:
        _require_native(self.isa, projection.weight.dtype)
        return AiterRouter(projection, routing, self._gpu)

    def experts(self, weights: ExpertWeights) -> interface.Experts:
        _require_native(self.isa, weights.down.weight.dtype)
        return AiterExperts(weights, self._gpu)

    def attention(self, spec: AttentionSpec, sinks: Tensor | None = None) -> interface.Attention:
        if spec.soft_cap:
            raise Unsupported("its soft cap is not used")
        if spec.latent is not None and sinks is None:
            return AiterLatentAttention(spec, self._gpu)
        return AiterAttention(spec, self._gpu, sinks)

    def indexer(self, spec: AttentionSpec) -> interface.Indexer:
        return AiterIndexer(spec, self._gpu)


def _require_native(arch: str, dtype: torch.dtype) -> None:
    if not calls.has_native_kernels(arch, dtype):
        raise Unsupported(f"no native kernels for {dtype} on {arch}")


def _dense(*tensors: Tensor) -> bool:
    return all(tensor.is_contiguous() and tensor.numel() for tensor in tensors)
