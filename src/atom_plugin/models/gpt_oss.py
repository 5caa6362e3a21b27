"""GPT-OSS: attention sinks, a window on every other layer, and biased, clamped experts."""

from atom_plugin.kernels.interface import Gating, Routing
from atom_plugin.layers.attention import SelfAttention
from atom_plugin.layers.expert_weights import ExpertReader
from atom_plugin.layers.moe import MixtureOfExperts
from atom_plugin.models.decoder import MLP, Decoder


class GptOss(Decoder):
    def attention(self, name: str, layer: int) -> SelfAttention:
        bias = self.config.get("attention_bias", True)
        window = self.config.window(layer, slides=layer % 2 == 0)
        return self.grouped_attention(name, window, qkv_bias=bias, out_bias=bias, sinks=True)

    def mlp(self, name: str, layer: int) -> MLP:
        config, count = self.config, self.config.either("num_local_experts", "num_experts")
        alpha = config.get("swiglu_alpha", 1.702)
        config.require(hidden_act_alpha=alpha)  # SGLang's spelling
        gating = Gating(alpha, config.get("swiglu_limit", 7.0), 1.0)
        reader = ExpertReader(self.build, count, self.hidden, config["intermediate_size"])
        return MixtureOfExperts(
            self.build,
            self.build.scorer(f"{name}.mlp.router", count, self.hidden, bias=True),
            Routing(config.either("num_experts_per_tok", "experts_per_token")),
            reader.interleaved(f"{name}.mlp.experts", gating),
        )
