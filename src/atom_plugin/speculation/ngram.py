"""Prompt lookup: what followed the last few tokens before will follow them again."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch

from atom_plugin.speculation.drafter import NO_DRAFT, Chains, Drafter, Guess


class NgramDrafter(Drafter):
    is_free = True

    def __init__(self, sizes: range) -> None:
        self._sizes = sizes

    def guesses(self, chains: Chains) -> Iterator[Guess]:
        for column in zip(*map(self._continuation, chains.histories), strict=True):
            tokens, confidence = zip(*column, strict=True)
            yield Guess(torch.tensor(tokens, device="cpu"), torch.tensor(confidence, device="cpu"))

    def _continuation(self, history: np.ndarray) -> Iterator[tuple[int, float]]:
        end, matched = latest_longest_match(history, self._sizes[-1])
        if matched < self._sizes[0]:
            yield from itertools.repeat((NO_DRAFT, 0.0))
        # Past the history's end, a repetition goes on repeating.
        for length, token in enumerate(itertools.cycle(history[end:]), start=matched):
            yield int(token), length / (length + 3)


def latest_longest_match(history: np.ndarray, longest: int) -> tuple[int, int]:
    """The index after the earlier run that matches most of the last tokens, and how many."""
    (ends,) = (history[:-1] == history[-1]).nonzero()
    if not len(ends):
        return 0, 0
    matched = 1
    while matched < longest:
        inside = ends[ends >= matched]
        longer = inside[history[inside - matched] == history[-1 - matched]] if len(inside) else ()
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    return int(ends[-1]) + 1, matched
