"""The `reference` back end's gated delta net, a token at a time."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from atom_plugin.contract import PADDING_SLOT, DeltaNetSpec, Limits, RecurrentCache, StateSlots
from atom_plugin.kernels import interface
from atom_plugin.kernels.interface import L2_EPS, DeltaNetWeights
from atom_plugin.kernels.reference.plan import BatchPlan, batch_of


class DeltaNet:
    def __init__(self, spec: DeltaNetSpec, weights: DeltaNetWeights) -> None:
        self._spec, self._weights = spec, weights

    def new_plan(self, limits: Limits) -> interface.Plan:
        return BatchPlan()

    def run(self, out: Tensor, x: Tensor, cache: RecurrentCache, plan: interface.Plan) -> None:
        batch, slots = batch_of(plan), cache.slots(self._spec)
        for row, (start, stop) in enumerate(itertools.pairwise(batch.query_start.tolist())):
            if start == stop:
                continue
            length = int(batch.seq_lens[row])
            slot = int(batch.block_table[row, (length - 1) // cache.block_size])
            if slot != PADDING_SLOT:
                own = StateSlots(*(part[slot] for part in slots))
                out[start:stop] = self._advance(own, x[start:stop].float(), length - (stop - start))

    def _advance(self, slot: StateSlots, x: Tensor, cached: int) -> Tensor:
        spec = self._spec
        settled, seen = slot.lengths.tolist()
        if cached == 0:
            slot.state.zero_()
        elif settled <= cached <= seen:
            for accepted in slot.drafts[: cached - int(settled)]:
                self._absorb(slot.state, accepted)
        else:
            slot.state.fill_(torch.nan)

        qkv, z, b, a = x.split([spec.channels, spec.value_size, *[spec.value_heads] * 2], dim=1)
        prepared = self._prepare(self._convolve(slot.inputs, qkv, cached), b, a)
        certain = 1 if len(x) <= 1 + spec.max_drafts else len(x)
        results = [self._absorb(slot.state, token) for token in prepared[:certain]]
        tentative = slot.state.clone()
        results += [self._absorb(tentative, token) for token in prepared[certain:]]
        slot.drafts[: len(x) - certain] = prepared[certain:]
        slot.lengths[0], slot.lengths[1] = cached + certain, cached + len(x)

        result = torch.stack(results)
        normed = result * torch.rsqrt(result.square().mean(-1, keepdim=True) + self._weights.eps)
        return (normed * self._weights.norm_weight).flatten(1) * F.silu(z)

    def _convolve(self, ring: Tensor, qkv: Tensor, cached: int) -> Tensor:
        width, zeros = self._spec.conv_width, torch.zeros_like(qkv[0])
        before = [
            ring[p % len(ring)] if p >= 0 else zeros for p in range(cached - width + 1, cached)
        ]
        windows = torch.stack([*before, *qkv]).unfold(0, width, 1)
        for position, token in enumerate(qkv, cached):
            ring[position % len(ring)] = token
        return F.silu((windows * self._weights.conv_weight.t()).sum(-1))

    def _prepare(self, mixed: Tensor, b: Tensor, a: Tensor) -> Tensor:
        """For each token: q and k as unit vectors, v, how much is written, and how much is kept."""
        spec, weights = self._spec, self._weights
        qk, v = mixed.split([2 * spec.key_size, spec.value_size], dim=1)
        qk = qk.unflatten(1, (-1, spec.key_dim))
        qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + L2_EPS)
        decay = torch.exp(-weights.decay_rate * F.softplus(a + weights.dt_bias))
        return torch.cat([qk.flatten(1), v, b.sigmoid(), decay], dim=1)

    def _absorb(self, state: Tensor, token: Tensor) -> Tensor:
        spec = self._spec
        qk, v, beta, decay = token.split([2 * spec.key_size, spec.value_size, *[len(state)] * 2])
        q, k = qk.view(2, spec.key_heads, -1, 1).repeat_interleave(spec.heads_per_key, dim=1)
        state *= decay[:, None, None]
        delta = beta[:, None] * (v.view(len(state), -1) - (state * k).sum(1))
        state += k * delta[:, None]
        return (state * q).sum(1) * spec.key_dim**-0.5
