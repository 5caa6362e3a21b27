"""The reference's sampling for all rows at once, with nothing read back from the device."""

import torch
from torch import Tensor

from atom_plugin.contract import Sampling
from atom_plugin.kernels.interface import NO_TOKEN


class BatchedSampler:
    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def sample(self, logits: Tensor, sampling: Sampling, kept: Tensor | None = None) -> Tensor:
        def column(values: Tensor) -> Tensor:
            return values.to(logits.device, non_blocking=True)[:, None]

        temperature = column(sampling.temperature).float()
        sound = logits.amax(-1, keepdim=True).isfinite()
        drawn = sound & (temperature != 0)
        # The other rows go through the same steps on zeros, and their results are dropped.
        scaled = torch.where(drawn, logits / temperature, 0.0)
        weights = (scaled - scaled.amax(-1, keepdim=True)).exp()
        filters = map(column, (sampling.min_p, sampling.top_k, sampling.top_p))
        floor = _floor(weights, sampling.top_p_of_whole, *filters)
        scaled.masked_fill_(weights < floor, -torch.inf)
        mass = scaled.double().softmax(-1).cumsum(-1)
        point = _uniform(column(sampling.seeds), column(sampling.positions)) * mass[:, -1:]
        # A parallel sum need not be flat across filtered tokens, so they are ruled out by name.
        allowed = scaled > -torch.inf
        point = point.minimum((mass * allowed).amax(-1, keepdim=True).nextafter(point * 0))
        picked = (allowed & (mass > point)).byte().argmax(-1, keepdim=True)
        if kept is not None:
            kept.copy_(torch.where(drawn, scaled, logits))
        tokens = torch.where(drawn, picked, logits.argmax(-1, keepdim=True))
        return torch.where(sound, tokens, NO_TOKEN)[:, 0]


def _floor(weights: Tensor, of_whole: bool, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The least weight that passes all three filters."""
    size = weights.shape[1]
    ranked = weights.sort(descending=True).values
    kth = ranked.gather(1, (top_k.long() - 1).clamp(0, size - 1))
    floor = torch.where((top_k > 0) & (top_k < size), kth, 0.0).maximum(min_p.float())
    mass = (ranked if of_whole else ranked * (ranked >= floor)).double().cumsum(-1)
    last = torch.searchsorted(mass, top_p * mass[:, -1:]).clamp(max=size - 1)
    return torch.where(top_p < 1, ranked.gather(1, last), 0.0).maximum(floor)


def _uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    return _shift(_mix(_mix(seeds.long()) + positions), 11).double() / 2**53


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's finaliser. int64 wraps as uint64 does, given its constants less 2**64."""
    x = x + (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ _shift(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shift(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    """To the right, without the sign."""
    return (x >> bits) & ((1 << 64 - bits) - 1)
