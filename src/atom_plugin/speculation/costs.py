"""How long a step takes on this CPU, by its number of tokens. It is measured once, at start-up."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from atom_plugin.contract import Batch, KVCache, RecurrentCache
from atom_plugin.kernels.interface import Plan
from atom_plugin.layers.state import PagedKV, RecurrentState
from atom_plugin.models.model import Model
from atom_plugin.speculation.drafter import Drafter

_SIZES = (1, 2, 4, 8, 16, 32, 64)
_TRIES = 3


@dataclass(frozen=True)
class StepCost:
    tokens: tuple[int, ...]
    seconds: tuple[float, ...]

    def __call__(self, tokens: int | np.ndarray) -> np.ndarray:
        """Past the last size, the multipliers are taken to be full."""
        beyond = np.maximum(np.divide(tokens, self.tokens[-1]), 1)
        return np.interp(tokens, self.tokens, self.seconds) * beyond

    def __str__(self) -> str:
        pairs = zip(self.tokens, self.seconds, strict=True)
        return ", ".join(f"{tokens} in {seconds * 1e3:.1f} ms" for tokens, seconds in pairs)


def measure(target: Model, drafter: Drafter) -> tuple[StepCost, StepCost]:
    """Of the target's step, and of one guess. Bind both afterwards: this lends them a cache."""
    limits, vocab_size = target.build.limits, target.family.config["vocab_size"]
    sizes = tuple(size for size in _SIZES if size <= min(limits.tokens, limits.context))
    plan = next(iter(target.state.values())).kernel.new_plan(limits)
    second_block = torch.tensor([[1]])  # The first is for padding.

    def lend(_name: str, state: PagedKV) -> tuple[KVCache, Plan]:
        spec = state.spec
        block = torch.zeros(2, spec.kv_heads, sizes[-1], spec.cached_dim, dtype=spec.cache_dtype)
        return KVCache.within(block, spec), plan

    def lend_slot(_name: str, state: RecurrentState) -> tuple[RecurrentCache, Plan]:
        return RecurrentCache(torch.zeros(2, state.spec.slot_size, dtype=torch.float32)), plan

    def seconds(run: Callable[[Tensor], object], size: int) -> float:
        positions, ends = torch.arange(size), torch.tensor([0, size])
        plan.update(Batch(ends, ends[1:], positions, second_block, positions + sizes[-1], size))
        started = time.perf_counter()
        run((positions + 1) * 7919 % vocab_size)  # different tokens, which use different experts
        return time.perf_counter() - started

    def cost(run: Callable[[Tensor], object]) -> StepCost:
        best = np.min([[seconds(run, size) for size in sizes] for _ in range(_TRIES)], axis=0)
        rising = np.minimum.accumulate(best[::-1])[::-1]  # Noise only ever adds.
        # Every rank must come to the same decisions.
        of_ranks = target.build.tp_group.all_gather(torch.tensor(rising.tolist())[:, None])
        return StepCost(sizes, tuple(of_ranks.amax(dim=1).tolist()))

    target.bind(lend)
    target.bind_recurrent(lend_slot)
    drafter.bind(lend)
    return cost(lambda token_ids: target.logits(target.forward(token_ids))), cost(drafter.rehearse)
