"""The ops that models are made of.

A back end is a set of factories. Each is called once at load with an op's weights, packs them as it
likes, and returns the op, or raises `Unsupported`. Ops write into buffers that the caller owns:
[tokens, features] in the model's dtype, with dense rows. They never synchronise with the device.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec, Batch, KVCache, Limits, Sampling
from atom_plugin.errors import AtomError
from atom_plugin.quantised import Weight

NO_TOKEN = -1  # sampled from a row that holds NaN or +inf, or nothing but -inf


class Unsupported(Exception):
    """This back end does not cover the problem. The message says why."""


@contextlib.contextmanager
def refusing_unsupported() -> Iterator[None]:
    """For when there is no other back end to try."""
    try:
        yield
    except Unsupported as error:
        raise AtomError(str(error), "choose a model within docs/features.md's limits") from error


@dataclass(frozen=True)
class Projection:
    weight: Weight  # [outputs, inputs]
    bias: Tensor | None = None
    scale: float = 1.0  # on the output, bias included. Only `Backend.linear` takes one.


@dataclass(frozen=True)
class Routing:
    """How a token's scores choose its experts, and weigh them. Ties go to the lower index."""

    chosen: int
    normalise: bool = True  # the chosen weights add up to 1
    scale: float = 1.0  # and are then multiplied by this
    # Weights are a softmax, or given this fp32 [experts], sigmoids. It only affects the choice.
    sigmoid_bias: Tensor | None = None
    # Only experts in the best groups are chosen. A group counts as its best expert under a
    # softmax, and as the sum of its best two under sigmoids.
    groups: int = 1
    groups_kept: int = 1
    shared: int = 0  # experts past the scored ones, which every token gets with weight 1

    @property
    def slots(self) -> int:
        return self.chosen + self.shared

    def misfit(self, experts: int) -> str | None:
        """Why it cannot choose among this many, in config.json's words."""
        size, uneven = divmod(experts, self.groups)
        if uneven or self.groups_kept > self.groups or (self.groups > 1 and size < 2):
            groups = f"n_group={self.groups} and topk_group={self.groups_kept}"
            return f"{groups} do not fit {experts} experts"
        if not 0 < self.chosen <= (among := size * self.groups_kept):
            return f"num_experts_per_tok={self.chosen}, but a token chooses among {among} experts"
        return None


class Choice(NamedTuple):
    scores: Tensor  # fp32 [tokens, experts], the router's scratch space
    ids: Tensor  # int32 [tokens, slots], valid even where a token is NaN
    weights: Tensor  # fp32 [tokens, slots]


@dataclass(frozen=True)
class Gating:
    """gate * sigmoid(slope * gate) * (up + offset), with gate <= limit and |up| <= limit."""

    slope: float = 1.0
    limit: float = math.inf
    offset: float = 0.0


SILU = Gating()


@dataclass(frozen=True)
class ExpertWeights:
    """Gated MLPs. Each weight and bias has the expert as an extra, first dimension."""

    gate: Projection
    up: Projection
    down: Projection
    gating: Gating = SILU


class Norm(Protocol):
    def __call__(self, out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
        """RMS-normalise x. Given a residual, first add x to it in place, and normalise that.

        A row that is several times as wide as the weight is taken a head at a time. `out` may be x.
        """


class Linear(Protocol):
    def __call__(self, out: Tensor, x: Tensor) -> None:
        """Project x."""


class Router(Protocol):
    def __call__(self, choice: Choice, x: Tensor) -> None:
        """Score the experts in fp32, and fill in each token's choice."""


class Experts(Protocol):
    def __call__(self, out: Tensor, x: Tensor, choice: Choice) -> None:
        """The weighted sum of each token's chosen experts."""


class Vocabulary(Protocol):
    """One [vocabulary, hidden] table, which can serve as embedding and head at once."""

    def embed(self, out: Tensor, token_ids: Tensor) -> None: ...

    def logits(self, out: Tensor, x: Tensor) -> None:
        """Here `out` is fp32, whatever the model's dtype."""


class Plan(Protocol):
    """A step's layout, shared by the layers that share a block table."""

    def update(self, batch: Batch) -> None:
        """Called once a step, outside any graph. Fills buffers that never move."""


class CacheWriter(Protocol):
    """An op with a paged cache, which only it reads and writes."""

    def new_plan(self, limits: Limits) -> Plan: ...

    def rotate_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        rotary: Tensor | None,
        cache: KVCache,
        plan: Plan,
    ) -> None:
        """Rotate q in place, and write rotated k, and v unless k holds it, to the step's slots.

        `rotary` is fp32 [positions, width], cosines then sines. In each head it turns the first
        `width` features after the latent, if there is one, pairing feature i with i + width / 2.
        With None, this only writes the cache.
        """


class Attention(CacheWriter, Protocol):
    def run(
        self, out: Tensor, q: Tensor, cache: KVCache, plan: Plan, selected: Tensor | None = None
    ) -> None:
        """Causal attention. With a `top`, it is over the keys that an indexer has `selected`."""


class Indexer(CacheWriter, Protocol):
    """Its spec has one KV head, a latent of 0, and a `top`."""

    def select(
        self, selected: Tensor, q: Tensor, weights: Tensor, cache: KVCache, plan: Plan
    ) -> None:
        """Fill int32 [tokens, top] with the positions of each token's best keys, rising, then -1.

        A key scores the sum over the heads of weight * max(q . key, 0), with fp32 [tokens, heads]
        `weights`. Ties go to the earlier key, and NaN comes last.
        """


class Sampler(Protocol):
    """Works row by row on fp32 logits, so that a row's neighbours cannot change its result."""

    def log_softmax(self, logits: Tensor) -> Tensor: ...

    def sample(self, logits: Tensor, sampling: Sampling, kept: Tensor | None = None) -> Tensor:
        """One int64 token a row. `kept` receives logits / temperature, -inf where filtered out."""


class Backend:
    name: str
    isa: str
    device: torch.device

    def norm(self, weight: Tensor, eps: float, bias: Tensor | None = None) -> Norm:
        """With a bias it is a layer norm, which first takes the mean away."""
        raise Unsupported("no such op")

    def linear(self, projection: Projection) -> Linear:
        raise Unsupported("no such op")

    def gated_linear(self, gate: Projection, up: Projection) -> Linear:
        """The first half of a gated MLP: silu(gate(x)) * up(x)."""
        raise Unsupported("no such op")

    def head_linear(self, weight: Tensor) -> Linear:
        """A matrix for each head: [heads, outputs, inputs], on [tokens, heads, features]."""
        raise Unsupported("no such op")

    def router(self, projection: Projection, routing: Routing) -> Router:
        raise Unsupported("no such op")

    def experts(self, weights: ExpertWeights) -> Experts:
        raise Unsupported("no such op")

    def vocabulary(self, table: Weight, logit_scale: float = 1.0) -> Vocabulary:
        raise Unsupported("no such op")

    def attention(self, spec: AttentionSpec, sinks: Tensor | None = None) -> Attention:
        """`sinks` is fp32 [heads]: a score that joins each softmax, and has no value."""
        raise Unsupported("no such op")

    def indexer(self, spec: AttentionSpec) -> Indexer:
        raise Unsupported("no such op")

    def sampler(self) -> Sampler:
        raise Unsupported("no such op")

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Return something that does what `step` does, more cheaply where the back end can.

        `step` only calls this back end's ops, on buffers and plans that never move, and
        `between_ops`.
        """
        return step

    def between_ops(self, call: Callable[[], object]) -> None:
        """Run something that is no op, such as a collective, at this point of a step."""
        call()

    def copy(self, out: Tensor, x: Tensor) -> None:
        self.between_ops(functools.partial(out.copy_, x))

    def add(self, out: Tensor, x: Tensor) -> None:
        self.between_ops(functools.partial(out.add_, x))
