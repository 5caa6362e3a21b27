"""The base of every family."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from atom_plugin.contract import AttentionSpec
from atom_plugin.errors import ConfigError
from atom_plugin.kernels.interface import QkNorm
from atom_plugin.layers.attention import GroupedQueryAttention
from atom_plugin.layers.block import Attention, Block, Layer, TransformerBlock
from atom_plugin.layers.builder import Builder
from atom_plugin.layers.norm import RmsNorm
from atom_plugin.layers.qk_norm import qk_norm
from atom_plugin.layers.rope import cos_sin_table
from atom_plugin.models.config import Config


class Family(ABC):
    """Says what an architecture's blocks are. It knows no host, no back end and no parallelism.

    In each method, `name` is the block's name in the checkpoint, such as model.layers.0.
    """

    hidden_act = "silu"
    has_partial_rope = False
    norm_weight_offset = 0.0
    embedding_scale = 1.0
    stream_scale = 1.0  # The family keeps the hidden states divided by this.
    logit_scale = 1.0
    logit_soft_cap: float | None = None
    unused_prefixes: tuple[str, ...] = ()  # of the tensors that only a draft head reads

    def __init__(self, config: Config, build: Builder) -> None:
        config.require(is_causal=True, dual_chunk_attention_config=None)
        self.config, self.build = config, build
        self.hidden_size, self.rms_norm_eps = config["hidden_size"], config["rms_norm_eps"]
        self.head_dim = config.get("head_dim", self.hidden_size // config["num_attention_heads"])
        self._cos_sin: dict[str | None, Tensor] = {}
        self.configure()
        config.require(hidden_act=self.hidden_act)

    def configure(self) -> None:  # noqa: B027
        """Read or refuse the options that hold for the whole model."""

    def block(self, name: str, layer: int) -> Block:
        return TransformerBlock(
            self.norm(f"{name}.input_layernorm"),
            self.attention(name, layer),
            self.norm(f"{name}.post_attention_layernorm"),
            self.mlp(name, layer),
        )

    @abstractmethod
    def attention(self, name: str, layer: int) -> Attention: ...

    @abstractmethod
    def mlp(self, name: str, layer: int) -> Layer: ...

    def carried_into(self, layer: int) -> dict[str, Tensor]:
        """The buffers that this block reads as an earlier one left them, besides the stream."""
        return {}

    def norm(self, name: str, width: int | None = None) -> RmsNorm:
        width = width or self.hidden_size
        return self.build.norm(name, width, self.rms_norm_eps, self.norm_weight_offset)

    def per_head_qk_norm(self, name: str) -> QkNorm:
        q_norm, k_norm = (self.norm(f"{name}.self_attn.{x}_norm", self.head_dim) for x in "qk")
        return qk_norm(q_norm, k_norm)

    def attention_spec(
        self, name: str, scale: float | None = None, **options: Any
    ) -> AttentionSpec:
        """Of the sizes in the config. `options` are `AttentionSpec`'s."""
        heads = self.config["num_attention_heads"]
        return self.build.attention_spec(
            f"{name}.self_attn",
            heads=heads,
            kv_heads=self.config.get("num_key_value_heads", heads),
            head_dim=self.head_dim,
            scale=self.head_dim**-0.5 if scale is None else scale,
            **options,
        )

    def gqa(
        self, name: str, spec: AttentionSpec, rope_of: str | None = None, **options: Any
    ) -> GroupedQueryAttention:
        """`options` are `GroupedQueryAttention`'s, and `rope_of` is as for `cos_sin`."""
        self.config.require(rope_is_neox_style=True)
        cos_sin, name = self.cos_sin(rope_of), f"{name}.self_attn"
        return GroupedQueryAttention(self.build, name, self.hidden_size, spec, cos_sin, **options)

    def cos_sin(self, layer_type: str | None = None) -> Tensor:
        """The RoPE table: of that type of layer, if the config has one for each."""
        if layer_type not in self._cos_sin:
            rope = self.rope(layer_type)
            if not self.has_partial_rope:
                Config(rope).require(partial_rotary_factor=1.0)
            rotary_dim = int(self.head_dim * rope["partial_rotary_factor"])
            table = cos_sin_table(rope, rotary_dim, self.build.limits.context)
            self._cos_sin[layer_type] = table.to(self.build.backend.device)
        return self._cos_sin[layer_type]

    def rope(self, layer_type: str | None = None) -> dict[str, Any]:
        return self.config.rope(layer_type)

    def skip_mtp_layers(self, count: int) -> None:
        """The layers after the last predict further tokens, for speculation."""
        first = self.config["num_hidden_layers"]
        self.build.checkpoint.skip(*(f"model.layers.{first + i}." for i in range(count)))

    def refuse_unread_windows(self) -> None:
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
