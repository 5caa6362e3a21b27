"""What every drafter is given, and what it gives.

A host numbers its running requests from 0, and reuses the numbers. Per-request state goes by them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from atom_plugin.kernels.interface import Sampler
from atom_plugin.layers.state import Provider, State

NO_DRAFT = -1
PREFIX = "draft."  # of the names of a drafter's state


@dataclass
class Step:
    """A step that the target has run and sampled. The plans still describe it."""

    token_ids: Tensor  # [tokens], with the padding of a graph that replayed it
    requests: Tensor  # [rows], their numbers
    last_kept: Tensor  # [rows], the index of each row's last token that was not a rejected draft
    next_tokens: Tensor  # [rows], what follows it: a sample, or more of the prompt


@dataclass
class Chains:
    """The requests to draft for. Each has KV slots for as many drafts as it may get."""

    requests: Tensor  # [rows], their numbers
    table_rows: Tensor  # [rows], their rows in the plans' block tables
    lengths: Tensor  # [rows], with the last sampled token, which the target has yet to run
    context: int  # No request gets longer, and none has slots past it.
    histories: Sequence[np.ndarray] = ()  # those tokens, for a drafter that `reads_histories`


class Guess(NamedTuple):
    tokens: Tensor  # [rows], NO_DRAFT where a chain has ended
    confidence: Tensor  # [rows], the drafter's own estimate that each is right, if those before are


class Drafter(ABC):
    reads_histories = True  # They are in host memory, so a GPU must be waited for.
    is_free = False  # Its guesses are worth making only to learn how good they are.

    @property
    def state(self) -> State:
        """Its KV, which lies in the same slots as the target's."""
        return {}

    def bind(self, provide: Provider) -> None:  # noqa: B027
        """It shares the target's plans, and rewrites them between the target's steps."""

    def follow(self, step: Step) -> None:  # noqa: B027
        """Called after every step of the target."""

    def backlog(self, chains: Chains) -> int:
        """How many more tokens than one a row the first guess would have to run."""
        return 0

    @abstractmethod
    def guesses(self, chains: Chains) -> Iterator[Guess]:
        """The next token of every chain, again and again. Each is computed when it is asked for."""

    def rehearse(self, token_ids: Tensor) -> None:  # noqa: B027
        """Does the work of one guess for that many rows, so that it can be measured."""


def greedy(sampler: Sampler, logits: Tensor) -> Guess:
    """Even NaN logits give a real token."""
    logprobs, tokens = sampler.log_softmax(logits).max(dim=-1)
    return Guess(tokens, logprobs.exp().nan_to_num(0.0))
