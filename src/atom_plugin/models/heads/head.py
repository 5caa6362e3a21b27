"""The base of every draft head."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from atom_plugin.layers.block import Stream
from atom_plugin.layers.state import State
from atom_plugin.models.family import Family
from atom_plugin.models.model import Model


class HeadOutput(NamedTuple):
    """The next step of the head, or of its target, overwrites both."""

    for_logits: Tensor
    fed_back: Tensor  # stands in for the target's state at the next position


class Head(ABC):
    """At position p it takes the target's state at p and the token at p + 1, and predicts p + 2."""

    state: State

    def __init__(self, family: Family, target: Model) -> None:
        self.family, self.build, self._target = family, family.build, target
        self._embedding, self._lm_head = target.vocabulary.embedding, target.vocabulary.lm_head
        roles = "residual", "normed", "update"
        self._stream_buffers = [self.build.buffer(role, family.hidden_size) for role in roles]
        self._joined = self.build.buffer("embedded and hidden", 2 * family.hidden_size)

    def target_states(self, tokens: int) -> Tensor:
        """What `forward` takes of the step that the target has just run."""
        return self._target.output(tokens)

    def forward(self, token_ids: Tensor, hidden: Tensor) -> HeadOutput:
        residual, normed, update = (buffer[: len(hidden)] for buffer in self._stream_buffers)
        joined = self._joined[: len(hidden)]
        embedded, beside = joined.chunk(2, dim=1)
        self._embedding.embed(embedded, token_ids)
        beside.copy_(hidden)
        return self._run(Stream(self.build, residual, normed, update, None), joined)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._lm_head.logits(hidden)

    def target_ids(self, own_ids: Tensor) -> Tensor:
        """A head may predict only a part of the target's vocabulary."""
        return own_ids

    @abstractmethod
    def _run(self, stream: Stream, joined: Tensor) -> HeadOutput:
        """A row of `joined` is an embedding, then a hidden state. The stream is still empty."""
