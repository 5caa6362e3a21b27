"""The residual stream, and the blocks that update it."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from atom_plugin.kernels.interface import Backend, Linear, Norm
from atom_plugin.layers.state import State


class Stream:
    """One step's hidden states. An update is added by the norm after it, in one kernel."""

    def __init__(self, residual: Tensor, normed: Tensor, update: Tensor) -> None:
        self._residual, self._normed, self._update = residual, normed, update
        self._has_update = False

    def normed(self, norm: Norm) -> Tensor:
        """The norm of the hidden states, in a buffer that the next call overwrites."""
        if self._has_update:
            norm(self._normed, self._update, self._residual)
        else:
            norm(self._normed, self._residual)
        self._has_update = False
        return self._normed

    def add(self, layer: Linear, x: Tensor, output_norm: Norm | None = None) -> None:
        """Adds layer(x) to the hidden states. `normed` or `hidden` must come between two calls."""
        layer(self._update, x)
        if output_norm:
            output_norm(self._update, self._update)
        self._has_update = True

    def hidden(self, backend: Backend) -> Tensor:
        """The hidden states themselves, until the next block runs."""
        if self._has_update:
            backend.add(self._residual, self._update)
        self._has_update = False
        return self._residual


class Attention(Protocol):
    @property
    def state(self) -> State: ...

    def __call__(self, out: Tensor, x: Tensor) -> None: ...


class Block(Protocol):
    @property
    def state(self) -> State: ...

    def __call__(self, stream: Stream) -> None: ...


@dataclass(frozen=True)
class TransformerBlock:
    """Pre-norm attention and MLP. A sandwich block also normalises what each of them adds."""

    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Linear
    attention_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None

    @property
    def state(self) -> State:
        return self.attention.state

    def __call__(self, stream: Stream) -> None:
        stream.add(self.attention, stream.normed(self.attention_norm), self.attention_output_norm)
        stream.add(self.mlp, stream.normed(self.mlp_norm), self.mlp_output_norm)
