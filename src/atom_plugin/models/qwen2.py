"""Qwen2 and Qwen2.5: biased queries, keys and values, and a window on the upper layers if asked."""

from atom_plugin.layers.attention import SelfAttention
from atom_plugin.models.llama import Llama


class Qwen2(Llama):
    def attention(self, name: str, layer: int) -> SelfAttention:
        self.config.require(scale_emb=1)
        return self.grouped_attention(name, self.window(layer), qkv_bias=True)

    def window(self, layer: int) -> int | None:
        config = self.config
        config.accept("sliding_window", "layer_types", "max_window_layers")
        if not config.get("use_sliding_window", False):
            return None
        return config.window(layer, slides=layer >= config["max_window_layers"])
