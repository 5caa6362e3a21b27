"""The `cpu` back end: each op checks its tensors, and hands their addresses to the library."""

from collections.abc import Callable

import torch
from torch import Tensor

from atom_plugin import machine
from atom_plugin.contract import AttentionSpec, Sampling
from atom_plugin.kernels import interface
from atom_plugin.kernels.cpu import abi
from atom_plugin.kernels.cpu.attention import Attention
from atom_plugin.kernels.cpu.library import Library
from atom_plugin.kernels.cpu.memory import Arena
from atom_plugin.kernels.cpu.moe import Experts, Router
from atom_plugin.kernels.cpu.packed import Packed
from atom_plugin.kernels.interface import ExpertWeights, Projection, Routing, Unsupported
from atom_plugin.quantised import Weight


class CpuBackend(interface.Backend):
    name = "cpu"
    device = torch.device("cpu")

    def __init__(self, isa: str | None = None, library_path: str | None = None) -> None:
        self.library = Library(isa, machine.usable_cores(), library_path)
        self.isa = self.library.isa
        self._arena = Arena()

    def norm(self, weight: Tensor, eps: float, bias: Tensor | None = None) -> interface.Norm:
        weight = weight.contiguous()
        dtype, width = abi.supported(weight.dtype), len(weight)
        bias = None if bias is None else bias.contiguous()

        def norm(out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
            tokens, heads = x.shape[0], max(x.shape[-1] // width, 1)
            named = {"x": x, "residual": residual, "out": out}.items()
            rows = (abi.rows(name, each, dtype, tokens, heads * width) for name, each in named)
            gain = abi.pointer("weight", weight, dtype, width)
            shift = None if bias is None else abi.pointer("bias", bias, dtype, width)
            self.library.call(
                abi.Norm(abi.DTYPES[dtype], tokens, heads, width, gain, shift, eps, *rows)
            )

        return norm

    def linear(self, projection: Projection) -> interface.Linear:
        return Packed(self.library, self._arena, projection)

    def gated_linear(self, gate: Projection, up: Projection) -> interface.Linear:
        return Packed(self.library, self._arena, gate, up)

    def head_linear(self, weight: Tensor) -> interface.Linear:
        return Packed(self.library, self._arena, Projection(weight)).by_head

    def router(self, projection: Projection, routing: Routing) -> interface.Router:
        return Router(self.library, self._arena, projection, routing)

    def experts(self, weights: ExpertWeights) -> interface.Experts:
        return Experts(self.library, self._arena, weights)

    def vocabulary(self, table: Weight, logit_scale: float = 1.0) -> interface.Vocabulary:
        return Packed(self.library, self._arena, Projection(table, scale=logit_scale))

    def attention(self, spec: AttentionSpec, sinks: Tensor | None = None) -> interface.Attention:
        return Attention(self.library, spec, sinks)

    def indexer(self, spec: AttentionSpec) -> interface.Indexer:
        if spec.heads > abi.MAX_INDEX_HEADS:
            raise Unsupported(f"the cpu back end takes up to {abi.MAX_INDEX_HEADS} indexer heads")
        return Attention(self.library, spec, None)

    def sampler(self) -> interface.Sampler:
        return _Sampler(self.library)

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        return self.library.record(step)

    def between_ops(self, call: Callable[[], object]) -> None:
        self.library.between_ops(call)


class _Sampler:
    def __init__(self, library: Library) -> None:
        self._library = library

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = logits.new_empty(logits.shape)
        rows = (abi.rows("logits", each, torch.float32, *logits.shape) for each in (logits, out))
        self._library.call(abi.LogSoftmax(*logits.shape, *rows))
        return out

    def sample(self, logits: Tensor, sampling: Sampling, kept: Tensor | None = None) -> Tensor:
        count, width = logits.shape
        tokens = torch.empty(count, dtype=torch.int64)
        reals = (sampling.temperature, sampling.top_p, sampling.min_p)
        integers = (sampling.top_k, sampling.seeds, sampling.positions, tokens)
        columns = [(each.float().contiguous(), torch.float32) for each in reals]
        columns += [(each.long().contiguous(), torch.int64) for each in integers]
        self._library.call(
            abi.Sample(
                count,
                width,
                sampling.top_p_of_whole,
                abi.rows("logits", logits, torch.float32, count, width),
                abi.rows("kept", kept, torch.float32, count, width),
                *(abi.pointer("a sampling parameter", *column, count) for column in columns),
            )
        )
        return tokens
