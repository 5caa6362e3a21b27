"""Llama, and the many checkpoints that share its architecture."""

from atom_plugin.layers.attention import SelfAttention
from atom_plugin.layers.mlp import GatedMLP
from atom_plugin.models.decoder import MLP, Decoder


class Llama(Decoder):
    def attention(self, name: str, layer: int) -> SelfAttention:
        bias = self.config.get("attention_bias", False)
        return self.grouped_attention(name, qkv_bias=bias, out_bias=bias)

    def mlp(self, name: str, layer: int) -> MLP:
        inner, bias = self.config["intermediate_size"], self.config.get("mlp_bias", False)
        return GatedMLP(self.build, f"{name}.mlp", self.hidden, inner, bias)
