"""Llama, and the many checkpoints that share its architecture."""

from atom_plugin.layers.block import Attention, Layer
from atom_plugin.layers.mlp import GatedMLP
from atom_plugin.models.family import Family


class Llama(Family):
    def configure(self) -> None:
        self.config.require(logit_scale=1.0)
        # Where a family has no biases, a checkpoint that has them is refused for its tensors.
        self.config.accept("attention_bias", "bias", "qkv_bias")

    def attention(self, name: str, layer: int) -> Attention:
        config = self.config
        bias = config.get("bias") is True or config.get("attention_bias", False)
        spec = self.attention_spec(name, sliding_window=self.sliding_window(layer))
        return self.gqa(name, spec, qkv_bias=config.get("qkv_bias", bias), o_bias=bias)

    def sliding_window(self, layer: int) -> int | None:
        return None

    def mlp(self, name: str, layer: int) -> Layer:
        size, bias = self.config["intermediate_size"], self.config.get("mlp_bias", False)
        return GatedMLP(self.build, f"{name}.mlp", self.hidden_size, size, bias=bias)
