"""Qwen3 with experts."""

from atom_plugin.kernels.interface import Routing
from atom_plugin.layers.block import Layer
from atom_plugin.layers.expert_weights import ExpertReader
from atom_plugin.layers.moe import MixtureOfExperts
from atom_plugin.models.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    def sliding_window(self, layer: int) -> int | None:
        self.config.accept("sliding_window", "max_window_layers")
        return self.config.get("sliding_window") if self.config.get("use_sliding_window") else None

    def mlp(self, name: str, layer: int) -> Layer:
        config, count = self.config, self.config.either("num_experts", "num_local_experts")
        config.require(shared_expert_intermediate_size=0)
        config.accept("intermediate_size", "mlp_only_layers")  # which not every layout needs
        skipped = (layer + 1) % config.get("decoder_sparse_step", 1)
        if not count or skipped or layer in config.get("mlp_only_layers", []):
            return super().mlp(name, layer)
        reader = ExpertReader(self.build, count, self.hidden_size, config["moe_intermediate_size"])
        return MixtureOfExperts(
            self.build,
            self.build.router_weights(f"{name}.mlp.gate", count, self.hidden_size),
            Routing(config["num_experts_per_tok"], renormalize=config["norm_topk_prob"]),
            reader.read(f"{name}.mlp.experts"),
        )
