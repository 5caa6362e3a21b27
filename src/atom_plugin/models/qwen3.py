"""Qwen3: each head of the queries and keys is normalised."""

from atom_plugin.layers.attention import SelfAttention
from atom_plugin.models.qwen2 import Qwen2


class Qwen3(Qwen2):
    def attention(self, name: str, layer: int) -> SelfAttention:
        self.config.require(qk_norm=True)
        bias = self.config.get("attention_bias", False)
        return self.grouped_attention(
            name, self.window(layer), qkv_bias=bias, out_bias=bias, head_norm_eps=self.eps
        )
