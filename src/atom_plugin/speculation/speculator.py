"""A drafter with its policy: all that a host's shell talks to."""

import itertools

import numpy as np
import torch
from torch import Tensor

from atom_plugin.speculation.config import Speculation
from atom_plugin.speculation.drafter import NO_DRAFT, Chains, Drafter
from atom_plugin.speculation.policy import AdaptivePolicy


class Speculator:
    """Without a policy, it always drafts as much as it may."""

    def __init__(self, asked: Speculation, drafter: Drafter, policy: AdaptivePolicy | None) -> None:
        self.method, self.max_drafts = asked.method, asked.max_drafts
        self.drafter, self._policy = drafter, policy

    def begin(self, request: int) -> None:
        """That number now stands for another request."""
        if self._policy:
            self._policy.acceptance.forget(request)

    def learn(self, request: int, sampled: list[int]) -> None:
        """What a request got from the step after `draft`."""
        if self._policy:
            self._policy.acceptance.learn(request, sampled)

    def draft(self, chains: Chains, room: np.ndarray) -> list[list[int]]:
        """For a CPU, where each row may have its own number of drafts, up to its `room`."""
        room = room.clip(0, self.max_drafts)
        if self._policy:
            return self._policy.draft(self.drafter, chains, room)
        drafts = zip(self.draft_all(chains, room.max()).tolist(), room, strict=True)
        return [[token for token in row[:most] if token != NO_DRAFT] for row, most in drafts]

    def draft_all(self, chains: Chains, count: int) -> Tensor:
        """[rows, count], padded with NO_DRAFT: one shape, as a GPU's graphs need."""
        drafts = torch.full((len(chains.requests), count), NO_DRAFT, device=chains.requests.device)
        for depth, guess in enumerate(itertools.islice(self.drafter.guesses(chains), count)):
            drafts[:, depth].copy_(guess.tokens, non_blocking=True)
        return drafts
