"""MiniMax-M2: Mixtral's experts under sigmoid routing, and norms across all heads of q and k."""

import torch

from atom_plugin.kernels.interface import Routing
from atom_plugin.layers.block import Attention
from atom_plugin.layers.qk_norm import qk_norm_across_heads
from atom_plugin.models.mixtral import Mixtral


class MiniMaxM2(Mixtral):
    has_partial_rope = True

    def configure(self) -> None:
        config = self.config
        config.require(use_qk_norm=True, qk_norm_type="per_layer", attention_bias=False)
        config.require(scoring_func="sigmoid", use_routing_bias=True, shared_intermediate_size=0)
        if rotary_dim := config.get("rotary_dim"):  # which the config's own code does not convert
            self.config = config.replaced(partial_rotary_factor=rotary_dim / self.head_dim)
        config.accept("max_model_len", "use_mtp", "mtp_transformer_layers")
        self.skip_mtp_layers(config.get("num_mtp_modules", 0))

    def attention(self, name: str, layer: int) -> Attention:
        spec = self.attention_spec(name)
        norm = qk_norm_across_heads(self.build, f"{name}.self_attn", spec, self.rms_norm_eps)
        return self.gqa(name, spec, qk_norm=norm)

    def routing(self, name: str, num_experts: int) -> Routing:
        checkpoint = self.build.checkpoint
        bias = checkpoint.view(f"{name}.e_score_correction_bias", num_experts)
        top_k = self.config["num_experts_per_tok"]
        return Routing(top_k, correction_bias=checkpoint.load(bias, torch.float32))
