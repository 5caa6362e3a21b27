"""The residual stream, and the blocks that update it."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from atom_plugin.contract import AllReduceNorm
from atom_plugin.kernels.interface import Linear, Norm
from atom_plugin.layers.builder import Builder
from atom_plugin.layers.norm import RmsNorm
from atom_plugin.layers.state import Declared


class Stream:
    """One step's hidden states. The norm after an update also sums it over the ranks, and adds it.

    What it returns is in its own buffers, or on a GPU in a tensor that a collective has made.
    """

    def __init__(
        self,
        build: Builder,
        residual: Tensor,
        normed: Tensor,
        update: Tensor,
        all_reduce_norm: AllReduceNorm | None,
    ) -> None:
        self._build, self._all_reduce_norm = build, all_reduce_norm
        self._residual, self._normed, self._update = residual, normed, update
        self._has_update = self._update_is_partial = False

    def normed(self, norm: RmsNorm) -> Tensor:
        """The norm of the hidden states, which the next call may overwrite."""
        fused = self._all_reduce_norm
        if not self._has_update:
            norm(self._normed, self._residual)
        elif fused and self._update_is_partial and norm.is_plain and fused.takes(self._update):
            self._has_update = False
            normed, self._residual = fused(self._update, self._residual, norm.weight, norm.eps)
            return normed
        else:
            norm(self._normed, self._take_update(), self._residual)
        return self._normed

    def add(self, layer: Linear, x: Tensor, output_norm: Norm | None = None) -> None:
        """Adds the ranks' sum of layer(x). `normed` or `hidden` must come between two calls."""
        layer(self._update, x)
        if output_norm:
            output_norm(self._update, self._build.all_reduce(self._update))
        self._has_update, self._update_is_partial = True, not output_norm

    def hidden(self) -> Tensor:
        """The hidden states themselves, until the next block runs."""
        if self._has_update:
            self._build.backend.add(self._residual, self._take_update())
        return self._residual

    def _take_update(self) -> Tensor:
        self._has_update = False
        return self._build.all_reduce(self._update) if self._update_is_partial else self._update


class Layer(Protocol):
    @property
    def input_proj(self) -> Linear | None:
        """A projection that reads all of x, if it has one."""

    def __call__(self, out: Tensor, x: Tensor) -> None:
        """Writes this rank's partial sum."""


class Attention(Layer, Protocol):
    @property
    def state(self) -> Declared: ...


class Block(Protocol):
    @property
    def state(self) -> Declared: ...

    def __call__(self, stream: Stream) -> None: ...


@dataclass(frozen=True)
class TransformerBlock:
    """Pre-norm attention and MLP. A sandwich block also normalises what each of them adds."""

    attention_norm: RmsNorm
    attention: Attention
    mlp_norm: RmsNorm
    mlp: Layer
    attention_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None

    def __post_init__(self) -> None:
        self.attention_norm.feeds(self.attention.input_proj)
        self.mlp_norm.feeds(self.mlp.input_proj)

    @property
    def state(self) -> Declared:
        return self.attention.state

    def __call__(self, stream: Stream) -> None:
        stream.add(self.attention, stream.normed(self.attention_norm), self.attention_output_norm)
        stream.add(self.mlp, stream.normed(self.mlp_norm), self.mlp_output_norm)
