"""Llama, and the many checkpoints that share its architecture."""

from atom_plugin.layers.attention import SelfAttention
from atom_plugin.layers.mlp import GatedMLP
from atom_plugin.models.decoder import MLP, Decoder


class Llama(Decoder):
    def attention(self, name: str, layer: int) -> SelfAttention:
        config = self.config
        config.require(logit_scale=1.0, rope_is_neox_style=True)
        bias = config.get("bias") is True or config.get("attention_bias", False)
        qkv_bias = config.get("qkv_bias", bias)
        return self.grouped_attention(name, self.window(layer), qkv_bias=qkv_bias, out_bias=bias)

    def window(self, layer: int) -> int | None:
        return None

    def mlp(self, name: str, layer: int) -> MLP:
        inner, bias = self.config["intermediate_size"], self.config.get("mlp_bias", False)
        return GatedMLP(self.build, f"{name}.mlp", self.hidden, inner, bias)
