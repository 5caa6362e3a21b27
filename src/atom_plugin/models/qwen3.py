"""Qwen3: each head of the queries and keys is normalised."""

from atom_plugin.layers.block import Attention
from atom_plugin.models.qwen2 import Qwen2


class Qwen3(Qwen2):
    def attention(self, name: str, layer: int) -> Attention:
        self.config.require(qk_norm=True)
        bias = self.config.get("attention_bias", False)
        spec = self.attention_spec(name, sliding_window=self.sliding_window(layer))
        return self.gqa(name, spec, qkv_bias=bias, o_bias=bias, qk_norm=self.per_head_qk_norm(name))
