"""Qwen2 and Qwen2.5: biased queries, keys and values, and a window on the upper layers if asked."""

from atom_plugin.layers.attention import SelfAttention
from atom_plugin.models.llama import Llama


class Qwen2(Llama):
    def attention(self, name: str, layer: int) -> SelfAttention:
        return self.grouped_attention(name, self.window(layer), qkv_bias=True)

    def window(self, layer: int) -> int | None:
        if not self.config.get("use_sliding_window", False):
            return None
        return self.config.window(layer, slides=layer >= self.config.get("max_window_layers", 28))
