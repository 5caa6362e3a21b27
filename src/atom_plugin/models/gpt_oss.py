"""GPT-OSS: attention sinks, a window on every other layer, and biased, clamped experts."""

from atom_plugin.kernels.interface import Gating, Routing
from atom_plugin.layers.block import Attention, Layer
from atom_plugin.layers.expert_weights import ExpertReader
from atom_plugin.layers.moe import MixtureOfExperts
from atom_plugin.models.family import Family


class GptOss(Family):
    def attention(self, name: str, layer: int) -> Attention:
        bias = self.config.get("attention_bias", True)
        window = self.config.sliding_window(layer, slides=layer % 2 == 0)
        spec = self.attention_spec(name, sliding_window=window)
        return self.gqa(name, spec, qkv_bias=bias, o_bias=bias, sinks=True)

    def mlp(self, name: str, layer: int) -> Layer:
        config, count = self.config, self.config.either("num_local_experts", "num_experts")
        alpha = config.get("swiglu_alpha", 1.702)
        config.require(hidden_act_alpha=alpha)  # SGLang's spelling
        gating = Gating(alpha, config.get("swiglu_limit", 7.0), 1.0)
        reader = ExpertReader(self.build, count, self.hidden_size, config["intermediate_size"])
        router = f"{name}.mlp.router"
        if f"{router}.linear.weight" in self.build.matrices:  # as some of Quark's releases wrap it
            router += ".linear"
        return MixtureOfExperts(
            self.build,
            self.build.router_weights(router, count, self.hidden_size, bias=True),
            Routing(config.either("num_experts_per_tok", "experts_per_token")),
            reader.interleaved(f"{name}.mlp.experts", gating),
        )
