"""The indexer of sparse attention (DSA), which selects each token's keys. Every rank runs it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from atom_plugin.layers.builder import Builder
from atom_plugin.layers.rope import neox_order
from atom_plugin.layers.state import PagedKV

_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    hidden_size: int
    q_lora_rank: int
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    rope_interleave: bool


def topk_indices(build: Builder, index_topk: int) -> Tensor:
    """What the last indexer selected. Layers without an indexer read it too."""
    return build.buffer("topk indices", index_topk, torch.int32)


class Indexer:
    """The published scores have a positive factor, which we leave out: it changes no choice."""

    def __init__(self, build: Builder, name: str, config: IndexerConfig, cos_sin: Tensor) -> None:
        backend, heads, head_dim = build.backend, config.index_n_heads, config.index_head_dim
        spec = build.attention_spec(
            name,
            heads=heads,
            kv_heads=1,
            head_dim=head_dim,
            scale=1.0,
            latent=0,
            index_topk=config.index_topk,
        )
        self._keys = PagedKV(spec, backend.indexer(spec))
        self.state = {name: self._keys}
        self._cos_sin = cos_sin
        interleaved = cos_sin.shape[1] if config.rope_interleave else 0
        rows = neox_order(head_dim, 0, interleaved, range(heads))
        order = rows[:head_dim]
        self._wq_b = backend.linear(
            build.column_parallel(f"{name}.wq_b", heads * head_dim, config.q_lora_rank, rows=rows)
        )
        self._wk = backend.linear(
            build.column_parallel(f"{name}.wk", head_dim, config.hidden_size, rows=order)
        )
        gain, bias = (
            build.checkpoint.load(build.checkpoint.view(f"{name}.k_norm.{part}", head_dim)[order])
            for part in ("weight", "bias")
        )
        self._k_norm = backend.norm(gain, _EPS, bias)
        weights_proj = build.router_weights(f"{name}.weights_proj", heads, config.hidden_size)
        self._weights_proj = backend.vocabulary(weights_proj.weight).logits  # for a result in fp32
        self._buffers = [
            build.buffer("index queries", heads * head_dim),
            build.buffer("index key", head_dim),
            build.buffer("index weights", heads, torch.float32),
            topk_indices(build, config.index_topk),
        ]

    def __call__(self, x: Tensor, q_a: Tensor) -> None:
        q, key, weights, selected = (buffer[: len(x)] for buffer in self._buffers)
        cache, plan = self._keys.binding
        self._wq_b(q, q_a)
        self._wk(key, x)
        self._k_norm(key, key)
        self._weights_proj(weights, x)
        self._keys.kernel.rotate_and_cache(q, key, None, self._cos_sin, cache, plan)
        self._keys.kernel.select(selected, q, weights, cache, plan)
