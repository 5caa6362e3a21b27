"""What a host hands a model."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

LONGEST_DECODE = 8  # no graph is captured for a step in which a sequence has more tokens
PADDING_SLOT = 0  # Both hosts give this recurrent state to the sequences that pad a step.


@dataclass(frozen=True)
class Limits:
    """The largest step that the host will ask for, so that buffers are allocated once."""

    tokens: int
    sequences: int
    context: int
    drafts: int = 0  # of one sequence


class LoraLimits(NamedTuple):
    slots: int  # the adapters that one step may have
    rank: int


class LowRank(NamedTuple):
    """An adapter's update to one projection: scale * b @ a."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


class ExpandedHead(NamedTuple):
    """The sizes of a head's key, RoPE part included, and of its value, as a latent expands to."""

    key_dim: int
    value_dim: int


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's causal attention, and so the KV memory that it needs from the host."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    dtype: torch.dtype
    sliding_window: int | None = None  # a token sees this many keys, its own included
    # Given, only keys are cached, and a key's first `latent` features are also its value.
    latent: int | None = None
    index_topk: int | None = None  # a token sees at most this many keys, which an indexer selects
    fp8: bool = False  # the cache holds e4m3fn bytes, of keys and values divided by `cache_scales`
    cache_scales: tuple[float, float] = field(default=(1.0, 1.0), repr=False)
    soft_cap: float | None = None  # a scaled score x becomes soft_cap * tanh(x / soft_cap)
    expanded: ExpandedHead | None = None  # given, prefills may be run in the expanded form

    @property
    def is_indexer(self) -> bool:
        """Its keys only choose what another layer attends to, so they hold no value."""
        return self.latent == 0

    @property
    def value_dim(self) -> int:
        return self.head_dim if self.latent is None else self.latent

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.uint8 if self.fp8 else self.dtype

    @property
    def cached_dim(self) -> int:
        """Elements cached for one KV head of one token."""
        return self.head_dim * (2 if self.latent is None else 1)

    @property
    def bytes_per_token(self) -> int:
        return self.kv_heads * self.cached_dim * self.cache_dtype.itemsize


@dataclass(frozen=True)
class KVCache:
    """Zero-copy views of one layer's KV memory, each [blocks, kv_heads, block_size, features].

    The hosts lay it out differently: only the last dimension is sure to be dense.
    """

    keys: Tensor
    values: Tensor
    is_transferred: bool = False  # to or from other servers, so a kernel may not rearrange it

    @staticmethod
    def within(memory: Tensor, spec: AttentionSpec) -> "KVCache":
        """In `memory` a key is followed by its value, unless it holds it."""
        values = memory[..., spec.head_dim :] if spec.latent is None else memory[..., : spec.latent]
        return KVCache(memory[..., : spec.head_dim], values)


@dataclass(frozen=True)
class DeltaNetSpec:
    """One layer's gated delta net, and so the memory that it needs for each sequence."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    dtype: torch.dtype
    max_drafts: int = 0

    @property
    def heads_per_key(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def key_size(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_size(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of q, k and v, which are convolved."""
        return 2 * self.key_size + self.value_size

    @property
    def prepared_size(self) -> int:
        """Of what the delta rule takes of a token: q, k, v, and two gates for each value head."""
        return self.channels + 2 * self.value_heads

    @property
    def input_size(self) -> int:
        """Of a projected token: q, k, v, z, b and a."""
        return self.prepared_size + self.value_size

    @property
    def slot_shapes(self) -> list[tuple[int, ...]]:
        """Of one sequence's `StateSlots`."""
        return [
            (self.value_heads, self.key_dim, self.value_dim),
            (self.conv_width + self.max_drafts, self.channels),
            (self.max_drafts, self.prepared_size),
            (2,),
        ]

    @property
    def slot_size(self) -> int:
        """In fp32 elements, up to a whole cache line."""
        size = sum(map(math.prod, self.slot_shapes))
        return size + -size % 16


class StateSlots(NamedTuple):
    """Each has the slot as its first dimension. Within a slot, a back end may choose its order."""

    state: Tensor
    inputs: Tensor  # the convolution's latest, each in the row of its position modulo their number
    drafts: Tensor  # prepared tokens that the state has yet to take in, should they be accepted
    lengths: Tensor  # the tokens that the state has taken in, and those plus the drafts


@dataclass(frozen=True)
class RecurrentCache:
    """One layer's state slots. A host copies a slot whole, and need not clear it."""

    memory: Tensor  # fp32 [slots, slot_size]
    # A sequence of n tokens has its slot in column (n - 1) // block_size of the block table.
    block_size: int = 2**30

    def slots(self, spec: DeltaNetSpec) -> StateSlots:
        sizes = list(map(math.prod, spec.slot_shapes))
        parts = self.memory[:, : sum(sizes)].split(sizes, dim=1)
        return StateSlots(
            *(x.unflatten(1, s) for x, s in zip(parts, spec.slot_shapes, strict=True))
        )


@dataclass(slots=True)
class Batch:
    """One step, as seen by the layers that share a block table.

    Prefill and decode rows may be mixed. A graph pads the step with sequences that have no query
    tokens, and with trailing tokens whose slot is negative. Index tensors are int32 or int64.
    """

    query_start: Tensor  # [sequences + 1], offsets into the step's tokens
    seq_lens: Tensor  # [sequences], this step's tokens included
    positions: Tensor  # [tokens]
    block_table: Tensor  # [sequences, blocks], where entries past a sequence's end mean nothing
    slots: Tensor  # [tokens], block * block_size + offset: where each token's KV is written
    max_query_len: int
    # Copies in host memory, by which a step that no graph replays is sized. A row of up to
    # `LONGEST_DECODE` tokens may have an upper bound for its length.
    query_start_cpu: Tensor | None = None
    seq_lens_cpu: Tensor | None = None


@dataclass(slots=True)
class Sampling:
    """How each row of logits is sampled. Every tensor is [rows]."""

    temperature: Tensor  # 0 is greedy
    top_k: Tensor  # off unless 0 < top_k < vocabulary
    top_p: Tensor
    min_p: Tensor
    seeds: Tensor  # with the position, the only source of randomness
    positions: Tensor
    # vLLM takes top_p of the mass that min_p and top_k leave, SGLang of the whole distribution.
    top_p_of_whole: bool = False


class AllReduceNorm(Protocol):
    def takes(self, x: Tensor) -> bool:
        """Whether a step of this size is worth it. Every rank gets the same answer."""

    def __call__(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The RMS norm of the residual plus the ranks' sum of x, and that total, as new tensors."""


class TensorParallelGroup:
    """The processes that share one model. This base is a model that is not shared."""

    rank = 0
    size = 1

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks. On a CPU it replaces x, and on a GPU it may be a new tensor."""
        return x

    def all_reduce_norm(self, like: Tensor) -> AllReduceNorm | None:
        """A fused kernel for rows like this one, if there is any. Every rank must ask."""
        return None

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's [rows, columns], side by side."""
        return x

    def all_gather_into(self, out: Tensor, x: Tensor) -> Tensor:
        """As many of `all_gather`'s columns as `out` has, which it returns."""
        return out.copy_(self.all_gather(x)[:, : out.shape[1]])


@dataclass(frozen=True)
class Mesh:
    """How the ranks of one stage divide a model, as one of them sees it."""

    # A replica's ranks. They divide its heads, its dense MLPs and its vocabulary.
    tp_group: TensorParallelGroup = field(default_factory=TensorParallelGroup)
    # Every rank of the replicas that share their experts, replica by replica.
    replicas_group: TensorParallelGroup | None = None
    # A layer's experts are dealt into this many runs. The ranks that get one run slice each expert.
    ep_size: int = 1

    @property
    def replicas(self) -> int:
        return self._expert_group.size // self.tp_group.size

    @property
    def replica(self) -> int:
        return self._expert_group.rank // self.tp_group.size

    @property
    def ep_rank(self) -> int:
        return self._expert_group.rank // self.expert_tp_size

    @property
    def expert_tp_size(self) -> int:
        return self._expert_group.size // self.ep_size

    @property
    def expert_tp_rank(self) -> int:
        return self._expert_group.rank % self.expert_tp_size

    @property
    def _expert_group(self) -> TensorParallelGroup:
        return self.replicas_group or self.tp_group
