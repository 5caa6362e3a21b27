"""What a layer is built from: this rank's part of the checkpoint, a back end, shared buffers."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec, Limits, Mesh
from atom_plugin.errors import AtomError
from atom_plugin.kernels.interface import (
    ROPE_AXES,
    Backend,
    Gating,
    Linear,
    Projection,
    Unsupported,
)
from atom_plugin.layers.lora import AdapterSlots, Cut, CutProjection
from atom_plugin.layers.norm import RmsNorm
from atom_plugin.quantised import Weight, alike, combine
from atom_plugin.weights import sharding
from atom_plugin.weights.cache_scales import cache_scales
from atom_plugin.weights.checkpoint import Checkpoint
from atom_plugin.weights.matrices import ALL, Matrices, View


class Builder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        matrices: Matrices,
        backend: Backend,
        limits: Limits,
        mesh: Mesh,
        fp8_cache: bool,
    ) -> None:
        self.checkpoint, self.matrices = checkpoint, matrices
        self.backend = backend
        self.limits = limits
        self.mesh, self.tp_group = mesh, mesh.tp_group
        self.most_expert_tokens = limits.tokens * mesh.replicas
        self.shared_by_replicas: list[Linear] = []  # layers, in the order in which they run
        self.replica_tokens: tuple[int, ...] = ()  # each replica's, in the step that is being run
        self.dtype, self.fp8_cache = checkpoint.dtype, fp8_cache
        self.takes_images = False  # If so, a layer may ask for `positions_by_axis`.
        self.rope_positions: Tensor | None = None  # int64 [max tokens, 3], which the host fills
        self.adapters: AdapterSlots | None = None  # With these, projections take LoRA updates.
        self._buffers: dict[tuple[str, int, torch.dtype], Tensor] = {}

    def buffer(self, role: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """[max tokens, width]. Layers run one after another, so a role needs only one buffer."""
        return self._buffer(role, self.limits.tokens, width, dtype or self.dtype)

    def expert_buffer(self, role: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """As `buffer`, with room for the tokens of all the replicas that share the experts."""
        return self._buffer(role, self.most_expert_tokens, width, dtype or self.dtype)

    def _buffer(self, role: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        key = role, width, dtype
        if key not in self._buffers:
            self._buffers[key] = torch.empty(rows, width, dtype=dtype, device=self.backend.device)
        return self._buffers[key]

    def positions_by_axis(self) -> Tensor:
        if self.rope_positions is None:
            self.rope_positions = self.buffer("positions", ROPE_AXES, torch.int64).zero_()
        return self.rope_positions

    def share_buffers(self, other: "Builder") -> None:
        """For a model that runs only once the other's results have been read."""
        self._buffers = other._buffers

    @property
    def buffers(self) -> list[Tensor]:
        return list(self._buffers.values())

    def share(self, total: int) -> slice:
        return sharding.share(total, self.tp_group.rank, self.tp_group.size, self.matrices.unit)

    def own_experts(self, count: int) -> range:
        return sharding.expert_share(count, self.mesh.ep_rank, self.mesh.ep_size)

    def attention_spec(self, name: str, **fields: Any) -> AttentionSpec:
        """`fields` are `AttentionSpec`'s, less those that describe the host's cache."""
        key_scale, value_scale = cache_scales(self.checkpoint, name, self.fp8_cache)
        scales = key_scale, value_scale if fields.get("latent") is None else key_scale
        return AttentionSpec(**fields, dtype=self.dtype, fp8=self.fp8_cache, cache_scales=scales)

    def column_parallel(
        self,
        name: str,
        outputs: int,
        inputs: int,
        bias: bool = False,
        rows: slice | list[int] = ALL,
    ) -> Projection:
        """A projection that gives this rank the outputs in `rows`."""
        stored = self.matrices.view(f"{name}.weight", outputs, inputs)
        weight = self.matrices.load_part(f"{name}.weight", stored, rows)
        return self._with_bias(weight, Cut(name, outputs, inputs, rows), bias)

    def router_weights(
        self,
        name: str,
        outputs: int,
        inputs: int,
        bias: bool = False,
        rows: slice | list[int] = ALL,
    ) -> Projection:
        """A small projection that a choice hangs on, which we therefore never quantise."""
        stored = self.matrices.view(f"{name}.weight", outputs, inputs)
        weight = self.matrices.load(stored[..., rows, :], as_stored=True)
        return self._with_bias(weight, Cut(name, outputs, inputs, rows), bias)

    def _with_bias(self, weight: Weight, cut: Cut, bias: bool) -> Projection:
        view, load = self.checkpoint.view, self.checkpoint.load
        loaded = load(view(f"{cut.module}.bias", cut.outputs)[cut.rows]) if bias else None
        return CutProjection(weight, loaded, cut=cut)

    def row_parallel(
        self, name: str, outputs: int, inputs: int, bias: bool, part: slice, scale: float = 1.0
    ) -> Linear:
        """Projects the inputs in `part`, which gives this rank's partial sum."""
        stored = self.matrices.view(f"{name}.weight", outputs, inputs)
        return self.row_parallel_of(name, stored, bias, part, scale)

    def row_parallel_of(
        self,
        name: str,
        stored: View,
        bias: bool,
        part: slice,
        scale: float = 1.0,
        columns: slice | list[int] | None = None,
    ) -> Linear:
        """As `row_parallel`, of a view. If that reorders its inputs, `part` is these `columns`."""
        matrices, matrix, (outputs, inputs) = self.matrices, f"{name}.weight", stored.shape
        sharding.require_whole_groups(name, inputs, part, matrices.groups(matrix, stored))
        weight = matrices.load_part(matrix, stored, columns=part)
        once = self._bias_once(f"{name}.bias", outputs) if bias else None
        linear = self.backend.linear(Projection(weight, once, scale))
        cut = Cut(name, outputs, inputs, columns=columns or part, scale=scale)
        return self.adapters.around(linear, [cut]) if self.adapters else linear

    def _bias_once(self, name: str, outputs: int) -> Tensor | None:
        """A bias that is added before the ranks are summed, and so by one of them."""
        view = self.checkpoint.view(name, outputs)
        return self.checkpoint.load(view) if self.tp_group.rank == 0 else None

    def merged_linear(self, *parts: Projection) -> Linear:
        """Projections of one input, side by side, which take adapters."""
        linear = self._by_runs(parts)
        return self.adapters.around(linear, _cuts(parts)) if self.adapters else linear

    def gated_linear(self, gate: Projection, up: Projection, gating: Gating) -> Linear:
        if not self.adapters:
            return self.backend.gated_linear(gate, up, gating)
        width = len(gate.weight)
        buffer = self.buffer("gate and up", 2 * width)
        with contextlib.suppress(Unsupported):
            gated = self.backend.updated_gated_linear(gate, up, gating)
            return self.adapters.within(gated, _cuts([gate, up]), buffer.zero_())
        project = self.merged_linear(gate, up)  # The updates belong before the activation.
        activate = self.backend.activation(self.dtype, width, gating)

        def gated_linear(out: Tensor, x: Tensor) -> None:
            project(both := buffer[: len(x)], x)
            activate(out, both)

        return gated_linear

    def _by_runs(self, parts: Sequence[Projection]) -> Linear:
        """An op for each run of one format and order."""
        runs = [[parts[0]]]
        for before, part in itertools.pairwise(parts):
            if alike(before.weight, part.weight) and (before.bias is None) == (part.bias is None):
                runs[-1].append(part)
            else:
                runs.append([part])
        ops = [self.backend.linear(_joined(run)) for run in runs]
        if len(ops) == 1:
            return ops[0]
        widths = [sum(len(part.weight) for part in run) for run in runs]

        def one_by_one(out: Tensor, x: Tensor) -> None:
            for op, piece in zip(ops, out.split(widths, dim=1), strict=True):
                op(piece, x)

        return one_by_one

    def all_reduce(self, x: Tensor) -> Tensor:
        return self.backend.all_reduce(self.tp_group, x) if self.tp_group.size > 1 else x

    def norm(self, name: str, width: int, eps: float, weight_offset: float = 0.0) -> RmsNorm:
        weight = self.checkpoint.take(f"{name}.weight", width)
        return RmsNorm(self.backend, weight, eps, weight_offset)


def _cuts(parts: Sequence[Projection]) -> list[Cut]:
    return [part.cut for part in parts if isinstance(part, CutProjection) and part.cut]


def _joined(parts: Sequence[Projection]) -> Projection:
    biases = [part.bias for part in parts if part.bias is not None]
    weight = combine([part.weight for part in parts], torch.cat)
    return Projection(weight, torch.cat(biases) if biases else None)


def require_alike(what: str, weights: Sequence[Weight]) -> None:
    if not alike(*weights):
        raise AtomError(f"{what} are run as one, so they must be quantised alike, in one act-order")
