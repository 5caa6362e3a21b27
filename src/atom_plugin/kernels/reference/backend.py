"""The `reference` back end's factories, and its ops that have no cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from atom_plugin.contract import AttentionSpec, DeltaNetSpec, Sampling
from atom_plugin.kernels import interface
from atom_plugin.kernels.interface import (
    NO_TOKEN,
    SILU,
    DeltaNetWeights,
    ExpertChoice,
    ExpertWeights,
    Gating,
    LoraSpec,
    Projection,
    Routing,
)
from atom_plugin.kernels.reference import attention
from atom_plugin.kernels.reference.delta_net import DeltaNet
from atom_plugin.kernels.reference.lora import Lora
from atom_plugin.quantised import Quantised, Weight, identity_like


class ReferenceBackend(interface.Backend):
    name = "reference"
    isa = "torch"

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)

    def norm(
        self, weight: Tensor, eps: float, bias: Tensor | None = None, weight_offset: float = 0.0
    ) -> interface.Norm:
        gain = weight.float() + weight_offset

        def norm(out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
            x = (x if residual is None else residual.add_(x)).float()
            x = x.unflatten(1, (x.shape[1] // len(weight), len(weight)))
            if bias is not None:
                x = x - x.mean(-1, keepdim=True)
            x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gain
            out.copy_((x if bias is None else x + bias).flatten(1))

        return norm

    def linear(self, projection: Projection) -> interface.Linear:
        def linear(out: Tensor, x: Tensor) -> None:
            out.copy_(_project(x, projection))

        return linear

    def gated_linear(
        self, gate: Projection, up: Projection, gating: Gating = SILU
    ) -> interface.Linear:
        def gated_linear(out: Tensor, x: Tensor) -> None:
            out.copy_(_gated(_project(x, gate), _project(x, up), gating))

        return gated_linear

    def activation(self, dtype: torch.dtype, width: int, gating: Gating) -> interface.Linear:
        def activation(out: Tensor, x: Tensor) -> None:
            gate, up = x.float().split(width, dim=1)
            out.copy_(_gated(gate, up, gating))

        return activation

    def lora(self, spec: LoraSpec) -> interface.Lora:
        return Lora(spec, self.device)

    def input_rounding(self, like: Quantised) -> interface.Linear:
        return self.linear(Projection(identity_like(like)))

    def head_linear(self, weight: Tensor) -> interface.Linear:
        def head_linear(out: Tensor, x: Tensor) -> None:
            out.copy_(torch.einsum("thi,hoi->tho", x.float(), weight.float()))

        return head_linear

    def router(self, projection: Projection, routing: Routing) -> interface.Router:
        return lambda choice, x: _route(choice, _project(x, projection), routing)

    def experts(self, weights: ExpertWeights) -> interface.Experts:
        def experts(out: Tensor, x: Tensor, choice: ExpertChoice) -> None:
            total = torch.zeros_like(out, dtype=torch.float32)
            for expert in filter(weights.held.__contains__, choice.ids.unique().tolist()):
                tokens, slots = (choice.ids == expert).nonzero(as_tuple=True)
                result = _expert(x[tokens], weights, expert - weights.first)
                total.index_add_(0, tokens, result * choice.weights[tokens, slots, None])
            out.copy_(total)

        return experts

    def vocabulary(
        self, table: Weight, logit_scale: float = 1.0, soft_cap: float | None = None
    ) -> interface.Vocabulary:
        return _Vocabulary(Projection(table, scale=logit_scale), soft_cap)

    def attention(self, spec: AttentionSpec, sinks: Tensor | None = None) -> interface.Attention:
        return attention.Attention(spec, sinks)

    def indexer(self, spec: AttentionSpec) -> interface.Indexer:
        return attention.Indexer(spec)

    def delta_net(self, spec: DeltaNetSpec, weights: DeltaNetWeights) -> interface.DeltaNet:
        return DeltaNet(spec, weights)

    def sigmoid_gate(self, dtype: torch.dtype, width: int, gates: int) -> interface.SigmoidGate:
        def sigmoid_gate(x: Tensor, gate: Tensor) -> None:
            x.copy_(x.float() * gate.float().sigmoid())

        return sigmoid_gate

    def multi_axis_rope(
        self, spec: AttentionSpec, cos_sin: Tensor, axes: Tensor
    ) -> interface.MultiAxisRope:
        def multi_axis_rope(q: Tensor, k: Tensor, positions: Tensor) -> None:
            angles = cos_sin.gather(0, positions[:, axes.repeat(2)])[:, None]
            for heads in (x.unflatten(1, (-1, spec.head_dim)) for x in (q, k)):
                heads.copy_(attention.rotate(heads, angles, 0))

        return multi_axis_rope

    def sampler(self) -> interface.Sampler:
        return _Sampler()


def _project(x: Tensor, projection: Projection) -> Tensor:
    bias = None if projection.bias is None else projection.bias.float()
    weight = projection.weight
    if isinstance(weight, Quantised):
        if weight.input_quant:
            x = weight.input_quant.apply(x.to(weight.dtype), weight.input_scale)
        weight = weight.dense()
    return F.linear(x.float(), weight.float(), bias) * projection.scale


def _route(choice: ExpertChoice, scores: Tensor, routing: Routing) -> None:
    def best(keys: Tensor, count: int) -> Tensor:
        return keys.sort(descending=True, stable=True).indices[:, :count]

    weights, keys = scores.softmax(-1), scores
    if routing.correction_bias is not None:
        weights = scores.sigmoid()
        keys = weights + routing.correction_bias
    if routing.n_group > 1:
        grouped = keys.unflatten(1, (routing.n_group, keys.shape[1] // routing.n_group))
        merits = grouped.topk(1 if routing.correction_bias is None else 2).values.sum(-1)
        kept = torch.zeros_like(merits).scatter(1, best(merits, routing.topk_group), 1).bool()
        keys = grouped.masked_fill(~kept[:, :, None], -torch.inf).flatten(1)
    ids = best(keys, routing.top_k)
    weights = weights.gather(1, ids)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    choice.ids[:, : routing.top_k] = ids
    choice.weights[:, : routing.top_k] = weights * routing.scale
    choice.ids[:, routing.top_k :] = scores.shape[1] + torch.arange(
        routing.shared, device=ids.device
    )
    choice.weights[:, routing.top_k :] = 1


def _expert(x: Tensor, weights: ExpertWeights, expert: int) -> Tensor:
    def project(x: Tensor, each: Projection) -> Tensor:
        bias = None if each.bias is None else each.bias[expert]
        return _project(x, Projection(each.weight[expert], bias))

    inner = _gated(project(x, weights.gate), project(x, weights.up), weights.gating)
    return project(inner, weights.down)


def _gated(gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
    gate, up = gate.clamp(max=gating.limit), up.clamp(-gating.limit, gating.limit)
    steepness = gating.slope + gating.cubic * gate.square() if gating.cubic else gating.slope
    return gate * (steepness * gate).sigmoid() * (up + gating.offset)


class _Vocabulary:
    def __init__(self, table: Projection, soft_cap: float | None) -> None:
        self._table, self._soft_cap = table, soft_cap

    def embed(self, out: Tensor, token_ids: Tensor) -> None:
        rows = self._table.weight[token_ids]
        out.copy_(rows.dense() if isinstance(rows, Quantised) else rows)

    def logits(self, out: Tensor, x: Tensor) -> None:
        out.copy_(attention.soft_capped(_project(x, self._table), self._soft_cap))


class _Sampler:
    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def sample(self, logits: Tensor, sampling: Sampling, kept: Tensor | None = None) -> Tensor:
        tokens = []
        for i, row in enumerate(logits):
            if not row.max().isfinite():
                tokens.append(NO_TOKEN)
            elif sampling.temperature[i] == 0:
                tokens.append(int(row.argmax()))
            else:
                row = _filter(row / sampling.temperature[i], sampling, i)
                mass = row.double().softmax(-1).cumsum(-1)
                point = _uniform(int(sampling.seeds[i]), int(sampling.positions[i])) * mass[-1]
                tokens.append(int(torch.searchsorted(mass, point, right=True)))
            if kept is not None:
                kept[i] = row
        return torch.tensor(tokens, dtype=torch.int64, device=logits.device)


def _filter(row: Tensor, sampling: Sampling, i: int) -> Tensor:
    """Each filter is a floor on the probability, so equal tokens stay or go together."""
    weights = (row - row.max()).exp()
    ranked = weights.sort(descending=True).values
    floor = float(sampling.min_p[i])
    if 0 < sampling.top_k[i] < len(row):
        floor = max(floor, float(ranked[sampling.top_k[i] - 1]))
    if sampling.top_p[i] < 1:
        mass = (ranked if sampling.top_p_of_whole else ranked[ranked >= floor]).double().cumsum(0)
        floor = max(floor, float(ranked[torch.searchsorted(mass, sampling.top_p[i] * mass[-1])]))
    return row.masked_fill(weights < floor, -torch.inf)


def _uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else: SplitMix64's finaliser, twice."""

    def mix(x: int) -> int:
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    return (mix(mix(seed) + position) >> 11) / 2**53
