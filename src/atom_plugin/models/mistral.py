"""Mistral: Llama with a sliding window."""

from atom_plugin.layers.attention import SelfAttention
from atom_plugin.models.llama import Llama


class Mistral(Llama):
    def attention(self, name: str, layer: int) -> SelfAttention:
        self.config.require(layer_types=None)  # transformers ignores it here, and vLLM obeys it
        return self.grouped_attention(name, self.config.get("sliding_window"))
