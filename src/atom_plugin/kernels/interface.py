"""The ops that models are made of.

A back end is a set of factories. Each is called once at load with an op's weights, packs them as it
likes, and returns the op, or raises `Unsupported`. Ops write into buffers that the caller owns:
[tokens, features] in the model's dtype, with dense rows. They never synchronise with the device.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from atom_plugin.contract import (
    AttentionSpec,
    Batch,
    DeltaNetSpec,
    KVCache,
    Limits,
    LowRank,
    RecurrentCache,
    Sampling,
    TensorParallelGroup,
)
from atom_plugin.errors import AtomError
from atom_plugin.quantised import Quantised, Weight

NO_TOKEN = -1  # sampled from a row that holds NaN or +inf, or nothing but -inf
ROPE_AXES = 3  # time, height and width, where a model places the patches of an image
L2_EPS = 1e-6  # under the root, where a delta net scales q and k to unit length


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

    top_k: int
    renormalize: bool = True  # the chosen weights add up to 1
    scale: float = 1.0  # and are then multiplied by this
    # Weights are a softmax, or given this fp32 [experts], sigmoids. It only affects the choice.
    correction_bias: Tensor | None = None
    # Only experts in the best groups are chosen. A group counts as its best expert under a
    # softmax, and as the sum of its best two under sigmoids.
    n_group: int = 1
    topk_group: int = 1
    shared: int = 0  # experts past the scored ones, which every token gets with weight 1

    @property
    def slots(self) -> int:
        return self.top_k + self.shared

    def why_invalid(self, experts: int) -> str | None:
        """Why it cannot choose among this many, in config.json's words."""
        size, uneven = divmod(experts, self.n_group)
        if uneven or self.topk_group > self.n_group or (self.n_group > 1 and size < 2):
            groups = f"n_group={self.n_group} and topk_group={self.topk_group}"
            return f"{groups} do not fit {experts} experts"
        if not 0 < self.top_k <= (among := size * self.topk_group):
            return f"num_experts_per_tok={self.top_k}, but a token chooses among {among} experts"
        return None


class ExpertChoice(NamedTuple):
    scores: Tensor  # fp32 [tokens, experts], the router's scratch space
    ids: Tensor  # int32 [tokens, slots], valid even where a token is NaN
    weights: Tensor  # fp32 [tokens, slots]


@dataclass(frozen=True)
class Gating:
    """A gated activation: gate * sigmoid(slope * gate + cubic * gate^3) * (up + offset).

    First the gate is clamped to at most `limit`, and up to within it.
    """

    slope: float = 1.0
    limit: float = math.inf
    offset: float = 0.0
    cubic: float = 0.0


SILU = Gating()
# 0.5 * (1 + tanh(z)) is sigmoid(2 * z).
GELU_TANH = Gating(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True)
class ExpertWeights:
    """Gated MLPs. Each weight and bias has the expert as an extra, first dimension."""

    gate: Projection
    up: Projection
    down: Projection
    gating: Gating = SILU
    slots: int = 1  # how many each token gets, shared ones included. Kernels are chosen by it.
    max_tokens: int = 1  # in a step. The self-check runs the kernels of every size up to this.
    # A rank may hold only a run of a layer's experts. A choice of any other then adds nothing.
    first: int = field(default=0, repr=False)
    elsewhere: int = field(default=0, repr=False)  # how many it does not hold

    @property
    def held(self) -> range:
        return range(self.first, self.first + len(self.down.weight))

    @property
    def total(self) -> int:
        return len(self.held) + self.elsewhere


@dataclass(frozen=True)
class DeltaNetWeights:
    """All in fp32."""

    conv_weight: Tensor  # [width, channels], from the oldest token to the newest
    decay_rate: Tensor  # [value heads]: exp(A_log)
    dt_bias: Tensor  # [value heads]
    norm_weight: Tensor  # [value_dim]
    eps: float


@dataclass(frozen=True)
class LoraSpec:
    slots: int
    rank: int  # at most
    outputs: int
    inputs: int
    dtype: torch.dtype

    def check(self, update: LowRank) -> None:
        rank, shapes = len(update.a), (update.a.shape, update.b.shape)
        if rank > self.rank or shapes != ((rank, self.inputs), (self.outputs, rank)):
            raise ValueError(f"an update of {shapes} does not fit {self}")


class Lora(Protocol):
    def load(self, slot: int, update: LowRank | None) -> None:
        """Between steps. A slot with None, as each is at first, adds nothing."""

    def __call__(self, out: Tensor, x: Tensor, token_slots: Tensor) -> None:
        """Add to each token its slot's update of x. `token_slots` is int32, and -1 for none."""


class UpdatedGatedLinear(Protocol):
    def __call__(self, out: Tensor, x: Tensor, updates: Tensor, token_slots: Tensor) -> None:
        """Where a token has a slot, its `updates` join the gate and up, and are then zeroed."""


class Norm(Protocol):
    def __call__(self, out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
        """RMS-normalise x. Given a residual, first add x to it in place, and normalise that.

        A row that is several times as wide as the weight is taken a head at a time. `out` may be x.
        """


class QkNorm(Protocol):
    def __call__(self, q: Tensor, k: Tensor) -> None:
        """Normalise both in place."""


class Linear(Protocol):
    def __call__(self, out: Tensor, x: Tensor) -> None:
        """Project x."""


class SigmoidGate(Protocol):
    def __call__(self, x: Tensor, gate: Tensor) -> None:
        """Multiply x in place by sigmoid(gate), which has one feature or as many as x."""


class MultiAxisRope(Protocol):
    def __call__(self, q: Tensor, k: Tensor, positions: Tensor) -> None:
        """Rotate both in place, as `rotate_and_cache` would. `positions` is int64 [tokens, 3]."""


class Router(Protocol):
    def __call__(self, choice: ExpertChoice, x: Tensor) -> None:
        """Score the experts in fp32, and fill in each token's choice."""


class Experts(Protocol):
    def __call__(self, out: Tensor, x: Tensor, choice: ExpertChoice) -> None:
        """The weighted sum of each token's chosen experts."""


class Vocabulary(Protocol):
    """One [vocabulary, hidden] table, which can serve as embedding and head at once."""

    def embed(self, out: Tensor, token_ids: Tensor) -> None: ...

    def logits(self, out: Tensor, x: Tensor) -> None:
        """Here `out` is fp32, whatever the model's dtype."""


class Plan(Protocol):
    """A step's layout, shared by the layers that share a block table."""

    @property
    def positions(self) -> Tensor:
        """Of the step's tokens. A graph's padding follows them, with positions that are valid."""

    @property
    def block_table(self) -> Tensor:
        """Of the step's sequences. More rows may follow them."""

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
        cos_sin: Tensor | None,
        cache: KVCache,
        plan: Plan,
    ) -> None:
        """Rotate q in place, and write rotated k, and v unless k holds it, to the step's slots.

        `cos_sin` is fp32 [positions, width], cosines then sines. In each head it turns the first
        `width` features after the latent, if there is one, pairing feature i with i + width / 2.
        With None, this only writes the cache.
        """


PagedOp = TypeVar("PagedOp", bound=CacheWriter)


class Attention(CacheWriter, Protocol):
    def run(
        self, out: Tensor, q: Tensor, cache: KVCache, plan: Plan, selected: Tensor | None = None
    ) -> None:
        """Causal attention. With an `index_topk`, over the keys that an indexer has `selected`."""


class UpProjections(NamedTuple):
    """What expands a latent to each head's key, less its RoPE part, and to its value."""

    w_uk: Tensor  # [heads, latent, features]
    w_uv: Tensor  # [heads, features, latent]


class TokenRun(NamedTuple):
    """Consecutive tokens of a step, and the plan with which `run` takes them alone."""

    rows: slice
    plan: Plan


@runtime_checkable
class ExpandingAttention(Attention, Protocol):
    """Latent attention that has the expanded form too. It is not batch-invariant."""

    def run_expanded(
        self,
        out: Tensor,
        q_nope: Tensor,
        q_rope: Tensor,
        weights: UpProjections,
        cache: KVCache,
        plan: Plan,
    ) -> list[TokenRun]:
        """Attends for the prefills where that is cheaper, and returns the tokens that are left.

        Queries are [tokens, heads, features]. `out` gets each head's value, not its latent.
        """


class Indexer(CacheWriter, Protocol):
    """Its spec has one KV head, a latent of 0, and an `index_topk`."""

    def select(
        self, selected: Tensor, q: Tensor, weights: Tensor, cache: KVCache, plan: Plan
    ) -> None:
        """Fill int32 [tokens, top] with the positions of each token's best keys, rising, then -1.

        A key scores the sum over the heads of weight * max(q . key, 0), with fp32 [tokens, heads]
        `weights`. Ties go to the earlier key, and NaN comes last.
        """


class DeltaNet(Protocol):
    def new_plan(self, limits: Limits) -> Plan: ...

    def run(self, out: Tensor, x: Tensor, cache: RecurrentCache, plan: Plan) -> None:
        """The convolution, the delta rule and the gated norm. A row of x is q, k, v, z, b and a.

        A head's state S keeps exp(-decay_rate * softplus(a + dt_bias)) of itself, then gains
        k (v - S'k)' * sigmoid(b). Its output S'q / sqrt(key_dim) is normed, and gated by silu(z).

        Of up to 1 + `max_drafts` tokens, all but the first may be drafts. They wait in the slot
        until the sequence's next step tells, by its length, how many were accepted.
        A sequence whose length does not follow on from its slot's gets NaN.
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

    def norm(
        self, weight: Tensor, eps: float, bias: Tensor | None = None, weight_offset: float = 0.0
    ) -> Norm:
        """RMS norm, or with a bias a layer norm. Its gain is `weight + weight_offset`, in fp32."""
        raise Unsupported("no such op")

    def quantising_norm(self, linear: Linear, weight: Tensor, eps: float) -> Norm:
        """An RMS norm of whole rows that `linear` reads next, and so may quantise for it too."""
        return self.norm(weight, eps)

    def qk_norm_across_ranks(
        self, tp_group: TensorParallelGroup, q_gain: Tensor, k_gain: Tensor, eps: float
    ) -> QkNorm:
        """RMS norms of a q and a k of which each rank has an equal part, and that part's gain."""
        raise Unsupported("no such op")

    def linear(self, projection: Projection) -> Linear:
        raise Unsupported("no such op")

    def gated_linear(self, gate: Projection, up: Projection, gating: Gating = SILU) -> Linear:
        """The first half of a gated MLP: by default, silu(gate(x)) * up(x)."""
        raise Unsupported("no such op")

    def activation(self, dtype: torch.dtype, width: int, gating: Gating) -> Linear:
        """What `gated_linear` does after its products. A dense input row is gate, then up."""
        raise Unsupported("no such op")

    def updated_gated_linear(
        self, gate: Projection, up: Projection, gating: Gating
    ) -> UpdatedGatedLinear:
        """For adapters. Where a back end lacks it, `linear` and `activation` serve."""
        raise Unsupported("no such op")

    def lora(self, spec: LoraSpec) -> Lora:
        raise Unsupported("no such op")

    def input_rounding(self, like: Quantised) -> Linear:
        """Only rounds its input, as a product with `like` would. `like` has an `input_quant`."""
        raise Unsupported("no such op")

    def head_linear(self, weight: Tensor) -> Linear:
        """A matrix for each head: [heads, outputs, inputs], on [tokens, heads, features]."""
        raise Unsupported("no such op")

    def router(self, projection: Projection, routing: Routing) -> Router:
        raise Unsupported("no such op")

    def experts(self, weights: ExpertWeights) -> Experts:
        raise Unsupported("no such op")

    def vocabulary(
        self, table: Weight, logit_scale: float = 1.0, soft_cap: float | None = None
    ) -> Vocabulary:
        """With a `soft_cap`, a scaled logit x becomes soft_cap * tanh(x / soft_cap)."""
        raise Unsupported("no such op")

    def attention(self, spec: AttentionSpec, sinks: Tensor | None = None) -> Attention:
        """`sinks` is fp32 [heads]: a score that joins each softmax, and has no value."""
        raise Unsupported("no such op")

    def indexer(self, spec: AttentionSpec) -> Indexer:
        raise Unsupported("no such op")

    def delta_net(self, spec: DeltaNetSpec, weights: DeltaNetWeights) -> DeltaNet:
        raise Unsupported("no such op")

    def sigmoid_gate(self, dtype: torch.dtype, width: int, gates: int) -> SigmoidGate:
        raise Unsupported("no such op")

    def multi_axis_rope(self, spec: AttentionSpec, cos_sin: Tensor, axes: Tensor) -> MultiAxisRope:
        """`axes` is int32: for each frequency, which of a token's three positions it follows."""
        raise Unsupported("no such op")

    def for_cache(self, op: PagedOp, cache: KVCache) -> PagedOp:
        """The op that is to serve a host's cache in `op`'s place. Ask before capturing a graph."""
        return op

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

    def all_reduce(self, tp_group: TensorParallelGroup, x: Tensor) -> Tensor:
        return tp_group.all_reduce(x)

    def embed_part(
        self, out: Tensor, token_ids: Tensor, table: Vocabulary, held: range, total: int
    ) -> None:
        """`table` has only the rows `held` of a vocabulary of `total`. Other tokens get zeros."""
        elsewhere = (token_ids < held.start) | (token_ids >= held.stop)
        table.embed(out, (token_ids - held.start).masked_fill_(elsewhere, 0))
        out.masked_fill_(elsewhere[:, None], 0)

    def copy(self, out: Tensor, x: Tensor) -> None:
        self.between_ops(functools.partial(out.copy_, x))

    def add(self, out: Tensor, x: Tensor) -> None:
        self.between_ops(functools.partial(out.add_, x))

    def scale_by_position(self, x: Tensor, scales: Tensor, plan: Plan) -> None:
        """Multiply each token by its row of `scales`, which is fp32 [positions, 1]."""
        self.between_ops(lambda: x.mul_(scales[plan.positions[: len(x)]]))
