"""Llama, and the many checkpoints that share its architecture."""

from atom_plugin.kernels.interface import Linear
from atom_plugin.layers.block import Attention
from atom_plugin.layers.mlp import GatedMLP
from atom_plugin.models.family import Family


class Llama(Family):
    def attention(self, name: str, layer: int) -> Attention:
        config = self.config
        config.require(logit_scale=1.0, rope_is_neox_style=True)
        bias = config.get("bias") is True or config.get("attention_bias", False)
        spec = self.attention_spec(name, sliding_window=self.sliding_window(layer))
        return self.gqa(name, spec, qkv_bias=config.get("qkv_bias", bias), o_bias=bias)

    def sliding_window(self, layer: int) -> int | None:
        return None

    def mlp(self, name: str, layer: int) -> Linear:
        size, bias = self.config["intermediate_size"], self.config.get("mlp_bias", False)
        return GatedMLP(self.build, f"{name}.mlp", self.hidden_size, size, bias=bias)
