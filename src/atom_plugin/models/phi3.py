"""Phi-3 and Phi-4: Llama, stored with its projections fused."""

from atom_plugin.layers.block import Attention, Layer
from atom_plugin.models.llama import Llama


class Phi3(Llama):
    has_partial_rope = True

    def attention(self, name: str, layer: int) -> Attention:
        self.config.require(layer_types=None)  # vLLM would obey them, and transformers would not
        spec = self.attention_spec(name, sliding_window=self.config.get("sliding_window"))
        q_size, kv_size = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        parts = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        self.build.matrices.unfuse(f"{name}.self_attn", "qkv_proj", parts, self.hidden_size)
        return self.gqa(name, spec)

    def mlp(self, name: str, layer: int) -> Layer:
        parts = dict.fromkeys(["gate_proj", "up_proj"], self.config["intermediate_size"])
        self.build.matrices.unfuse(f"{name}.mlp", "gate_up_proj", parts, self.hidden_size)
        return super().mlp(name, layer)
