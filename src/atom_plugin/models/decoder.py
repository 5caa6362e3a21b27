"""The pre-norm decoder that every family shares: a family says what its attention and MLP are."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from tqdm import tqdm

from atom_plugin.contract import KVCache
from atom_plugin.errors import ConfigError
from atom_plugin.kernels.interface import Norm, Plan
from atom_plugin.layers.attention import CachingLayer, SelfAttention
from atom_plugin.layers.builder import Builder
from atom_plugin.layers.latent import LatentAttention
from atom_plugin.layers.rotary import rotary_table
from atom_plugin.layers.vocabulary import EmbeddingAndHead
from atom_plugin.models.config import Config

Attention = SelfAttention | LatentAttention
MLP = Callable[[Tensor, Tensor], None]

# Steps up to this size are recorded and replayed. In larger ones Python's share is negligible.
_LARGEST_RECORDED = 128


@dataclass(frozen=True)
class _Block:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: MLP


class Decoder(ABC):
    """A host calls `bind` once. Each step it updates its plans, then calls `forward`."""

    rotates_part_of_a_head = False

    def __init__(
        self, config: Config, build: Builder, eps: float | None = None, logit_scale: float = 1.0
    ) -> None:
        config.require(hidden_act="silu", is_causal=True, dual_chunk_attention_config=None)
        self.config, self.build = config, build
        self.hidden, self.eps = config["hidden_size"], eps or config["rms_norm_eps"]
        self.head_dim = config.get("head_dim", self.hidden // config["num_attention_heads"])
        self.rotary = self._rotary_table()
        # First, so that the largest tensor is unpacked while little else is in memory.
        tied = config.get("tie_word_embeddings", False)
        vocabulary = EmbeddingAndHead(build, config["vocab_size"], self.hidden, tied, logit_scale)
        self._embed, self.logits = vocabulary.embed, vocabulary.logits
        quiet = build.ranks.rank > 0 or build.backend.device.type == "meta"
        layers = range(config["num_hidden_layers"])
        shown = tqdm(layers, "atom: loading", unit="layer", mininterval=2, disable=quiet)
        self._blocks = [self._block(f"model.layers.{layer}", layer) for layer in shown]
        self._refuse_unread_windows()
        self._final_norm = build.norm("model.norm", self.hidden, self.eps)
        self._residual, self._normed, self._update = (
            build.buffer(role, self.hidden) for role in ("residual", "normed", "update")
        )
        self._recorded: dict[int, Callable[[], None]] = {}

    @abstractmethod
    def attention(self, name: str, layer: int) -> Attention:
        """`name` is the block's, such as model.layers.0."""

    @abstractmethod
    def mlp(self, name: str, layer: int) -> MLP: ...

    def grouped_attention(
        self, name: str, window: int | None = None, scale: float | None = None, **options: Any
    ) -> SelfAttention:
        """Attention of the sizes in the config. `options` are `SelfAttention`'s."""
        heads = self.config["num_attention_heads"]
        kv_heads = self.config.get("num_key_value_heads", heads)
        scale = self.head_dim**-0.5 if scale is None else scale
        name = f"{name}.self_attn"
        spec = self.build.spec(name, heads, kv_heads, self.head_dim, scale, window=window)
        return SelfAttention(self.build, name, self.hidden, spec, self.rotary, **options)

    @property
    def attention_layers(self) -> list[CachingLayer]:
        """Each block's attention in order, and then the indexers."""
        layers = [block.attention for block in self._blocks]
        return [*layers, *(helper for layer in layers for helper in layer.helpers)]

    def bind(self, bindings: Sequence[tuple[KVCache, Plan]]) -> None:
        """Give each of `attention_layers` its KV memory and the plan of its group."""
        for layer, binding in zip(self.attention_layers, bindings, strict=True):
            layer.binding = binding
        self._recorded.clear()

    def forward(self, token_ids: Tensor) -> Tensor:
        """The tokens' hidden states, in a buffer that the next step overwrites."""
        tokens = token_ids.shape[0]
        self._embed(self._residual[:tokens], token_ids)
        if tokens > _LARGEST_RECORDED:
            self._run_blocks(tokens)
        else:
            if tokens not in self._recorded:
                step = functools.partial(self._run_blocks, tokens)
                self._recorded[tokens] = self.build.backend.record(step)
            self._recorded[tokens]()
        return self._normed[:tokens]

    def _rotary_table(self) -> Tensor:
        rope = self.config.rope()
        if not self.rotates_part_of_a_head:
            Config(rope).require(partial_rotary_factor=1.0)
        width = int(self.head_dim * rope["partial_rotary_factor"])
        return rotary_table(rope, width, self.build.limits.context).to(self.build.backend.device)

    def _refuse_unread_windows(self) -> None:
        """vLLM gives any architecture a window, and transformers only those that have one."""
        config = self.config
        if config.was_read("sliding_window"):
            return
        window, kinds = config.get("sliding_window", 0), config.get("layer_types")
        slides = "sliding_attention" in kinds if kinds else True
        if slides and 0 < window < self.build.limits.context:
            listed = " with layer_types" if kinds else ""
            raise ConfigError(
                f"config.json: sliding_window={window}{listed} is not supported for"
                f" {type(self).__name__}",
                f"override sliding_window with null for full attention, or serve at most {window}"
                " tokens of context",
            )

    def _block(self, name: str, layer: int) -> _Block:
        return _Block(
            self.build.norm(f"{name}.input_layernorm", self.hidden, self.eps),
            self.attention(name, layer),
            self.build.norm(f"{name}.post_attention_layernorm", self.hidden, self.eps),
            self.mlp(name, layer),
        )

    def _run_blocks(self, tokens: int) -> None:
        residual, x, update = (b[:tokens] for b in (self._residual, self._normed, self._update))
        for index, block in enumerate(self._blocks):
            if index == 0:
                block.attention_norm(x, residual)
            else:
                block.attention_norm(x, update, residual)
            block.attention(update, x)
            self.build.sum_over_ranks(update)
            block.mlp_norm(x, update, residual)
            block.mlp(update, x)
            self.build.sum_over_ranks(update)
        self._final_norm(x, update, residual)
