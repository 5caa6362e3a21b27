"""Qwen2 and Qwen2.5: biased queries, keys and values, and a window on the upper layers if asked."""

from atom_plugin.layers.block import Attention
from atom_plugin.models.llama import Llama


class Qwen2(Llama):
    def attention(self, name: str, layer: int) -> Attention:
        self.config.require(scale_emb=1, qk_norm=False)
        spec = self.attention_spec(name, sliding_window=self.sliding_window(layer))
        return self.gqa(name, spec, qkv_bias=True)

    def sliding_window(self, layer: int) -> int | None:
        config = self.config
        config.accept("sliding_window", "layer_types", "max_window_layers")
        if not config.get("use_sliding_window", False):
            return None
        return config.sliding_window(layer, slides=layer >= config["max_window_layers"])
