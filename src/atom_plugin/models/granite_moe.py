"""GraniteMoE: experts, and a multiplier on the embedding, the scores, each block and the logits."""

from atom_plugin.kernels.interface import Routing
from atom_plugin.layers.attention import SelfAttention
from atom_plugin.layers.builder import Builder
from atom_plugin.layers.expert_weights import ExpertReader
from atom_plugin.layers.moe import MixtureOfExperts
from atom_plugin.models.config import Config
from atom_plugin.models.decoder import MLP, Decoder


class GraniteMoe(Decoder):
    def __init__(self, config: Config, build: Builder) -> None:
        config.require(shared_intermediate_size=0)
        # We keep the residual divided by the embedding's multiplier. Only norms read it, and they
        # give the same result once their epsilon is scaled to match.
        embedding = config["embedding_multiplier"]
        self._block_scale = config["residual_multiplier"] / embedding
        eps = config["rms_norm_eps"] / embedding**2
        super().__init__(config, build, eps, logit_scale=1 / config["logits_scaling"])

    def attention(self, name: str, layer: int) -> SelfAttention:
        bias = self.config.get("attention_bias", False)
        scale = self.config["attention_multiplier"]
        return self.grouped_attention(
            name, scale=scale, qkv_bias=bias, out_bias=bias, out_scale=self._block_scale
        )

    def mlp(self, name: str, layer: int) -> MLP:
        name, count = f"{name}.block_sparse_moe", self.config["num_local_experts"]
        reader = ExpertReader(self.build, count, self.hidden, self.config["intermediate_size"])
        if f"{name}.router.weight" in self.build.checkpoint:  # renamed by transformers 5
            router, experts = f"{name}.router", reader.read(f"{name}.experts")
        else:
            router = f"{name}.router.layer"
            experts = reader.fused(f"{name}.input_linear.weight", f"{name}.output_linear.weight")
        routing = Routing(self.config["num_experts_per_tok"], scale=self._block_scale)
        return MixtureOfExperts(
            self.build, self.build.scorer(router, count, self.hidden), routing, experts
        )
