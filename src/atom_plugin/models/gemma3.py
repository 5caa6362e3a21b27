"""Gemma-3's text model: Gemma-2 with normalised heads, and a RoPE for each type of layer."""

from atom_plugin.layers.block import Attention
from atom_plugin.models.gemma2 import Gemma2


class Gemma3(Gemma2):
    def attention(self, name: str, layer: int) -> Attention:
        config, bias = self.config, self.config.get("attention_bias", False)
        # transformers' Gemma-3 ignores this cap, and vLLM's applies it. No release sets it.
        config.require(attn_logit_softcapping=None)
        if (kind := config["layer_types"][layer]) == "sliding_attention":
            config.require(rope_local_base_freq=self.rope(kind)["rope_theta"])
        config.accept("sliding_window_pattern")  # from which transformers derives layer_types
        spec = self.layer_spec(name, layer)
        return self.gqa(
            name,
            spec,
            rope_of=kind,
            qkv_bias=bias,
            o_bias=bias,
            qk_norm=self.per_head_qk_norm(name),
        )
