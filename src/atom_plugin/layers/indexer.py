"""The indexer of sparse attention, which selects each token's keys. Every rank runs all of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from atom_plugin.kernels import interface
from atom_plugin.layers.attention import CachingLayer
from atom_plugin.layers.builder import Builder
from atom_plugin.layers.rotary import in_halves

_EPS = 1e-6


@dataclass(frozen=True)
class IndexerShape:
    hidden: int
    query_rank: int
    heads: int
    width: int
    top: int
    interleaved: bool


def selection(build: Builder, top: int) -> Tensor:
    """What the last indexer selected. Layers without an indexer read it too."""
    return build.buffer("selected keys", top, torch.int32)


class Indexer(CachingLayer[interface.Indexer]):
    """The published scores have a positive factor, which we leave out: it changes no choice."""

    def __init__(self, build: Builder, name: str, shape: IndexerShape, rotary: Tensor) -> None:
        backend, heads, width = build.backend, shape.heads, shape.width
        self.spec = build.spec(name, heads, 1, width, 1.0, latent=0, top=shape.top)
        self.kernel = backend.indexer(self.spec)
        self._rotary = rotary
        rows = in_halves(width, 0, rotary.shape[1] * shape.interleaved, range(heads))
        order = rows[:width]
        self._project_query = backend.linear(
            build.projection(f"{name}.wq_b", heads * width, shape.query_rank, rows=rows)
        )
        self._project_key = backend.linear(
            build.projection(f"{name}.wk", width, shape.hidden, rows=order)
        )
        gain, bias = (
            build.checkpoint.load(build.checkpoint.view(f"{name}.k_norm.{part}", width)[order])
            for part in ("weight", "bias")
        )
        self._key_norm = backend.norm(gain, _EPS, bias)
        weigher = build.scorer(f"{name}.weights_proj", heads, shape.hidden)
        self._weigh_heads = backend.vocabulary(weigher.weight).logits  # for a result in fp32
        self._buffers = [
            build.buffer("index queries", heads * width),
            build.buffer("index key", width),
            build.buffer("index weights", heads, torch.float32),
            selection(build, shape.top),
        ]

    def __call__(self, x: Tensor, low_rank_query: Tensor) -> None:
        q, key, weights, selected = (buffer[: len(x)] for buffer in self._buffers)
        self._project_query(q, low_rank_query)
        self._project_key(key, x)
        self._key_norm(key, key)
        self._weigh_heads(weights, x)
        self.kernel.rotate_and_cache(q, key, None, self._rotary, *self.bound)
        self.kernel.select(selected, q, weights, *self.bound)
