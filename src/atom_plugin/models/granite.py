"""Granite: Llama with a multiplier on the embedding, the scores, each update and the logits."""

from atom_plugin.layers.block import Attention, Layer
from atom_plugin.layers.mlp import GatedMLP
from atom_plugin.models.family import Family


class Granite(Family):
    def configure(self) -> None:
        self.config.require(layer_rope_theta=None, attention_sinks=False, bias=False, logit_scale=1)
        # The hidden states stay divided by the embedding's multiplier. Only norms read them, and
        # those give the same result once their epsilon is scaled to match.
        self.stream_scale = self.config["embedding_multiplier"]
        self.rms_norm_eps /= self.stream_scale**2
        self.update_scale = self.config["residual_multiplier"] / self.stream_scale
        self.logit_scale = 1 / self.config["logits_scaling"]

    def attention(self, name: str, layer: int) -> Attention:
        bias = self.config.get("attention_bias", False)
        spec = self.attention_spec(name, scale=self.config["attention_multiplier"])
        return self.gqa(name, spec, qkv_bias=bias, o_bias=bias, o_scale=self.update_scale)

    def mlp(self, name: str, layer: int) -> Layer:
        return GatedMLP(
            self.build,
            f"{name}.mlp",
            self.hidden_size,
            self.config["intermediate_size"],
            bias=self.config.get("mlp_bias", False),
            down_scale=self.update_scale,
        )
