"""Gemma-2: four norms a block, GeGLU, soft-capped scores and logits, and alternating windows."""

from atom_plugin.contract import AttentionSpec
from atom_plugin.kernels.interface import GELU_TANH
from atom_plugin.layers.block import Attention, Block, Layer, TransformerBlock
from atom_plugin.layers.mlp import GatedMLP
from atom_plugin.models.family import Family


class Gemma2(Family):
    hidden_act = "gelu_pytorch_tanh"
    norm_weight_offset = 1.0

    def configure(self) -> None:
        self.config.require(hidden_activation=self.hidden_act, use_bidirectional_attention=False)
        self.embedding_scale = self.hidden_size**0.5
        self.logit_soft_cap = self.config.get("final_logit_softcapping")

    def block(self, name: str, layer: int) -> Block:
        return TransformerBlock(
            attention_norm=self.norm(f"{name}.input_layernorm"),
            attention=self.attention(name, layer),
            attention_output_norm=self.norm(f"{name}.post_attention_layernorm"),
            mlp_norm=self.norm(f"{name}.pre_feedforward_layernorm"),
            mlp=self.mlp(name, layer),
            mlp_output_norm=self.norm(f"{name}.post_feedforward_layernorm"),
        )

    def attention(self, name: str, layer: int) -> Attention:
        bias = self.config.get("attention_bias", False)
        return self.gqa(name, self.layer_spec(name, layer), qkv_bias=bias, o_bias=bias)

    def layer_spec(self, name: str, layer: int) -> AttentionSpec:
        return self.attention_spec(
            name,
            scale=self.config["query_pre_attn_scalar"] ** -0.5,
            sliding_window=self.config.sliding_window(layer, slides=layer % 2 == 0),
            soft_cap=self.config.get("attn_logit_softcapping"),
        )

    def mlp(self, name: str, layer: int) -> Layer:
        size = self.config["intermediate_size"]
        return GatedMLP(self.build, f"{name}.mlp", self.hidden_size, size, gating=GELU_TANH)
