"""Qwen3.5 with experts, and a shared one that each token gates."""

from atom_plugin.kernels.interface import Routing
from atom_plugin.layers.block import Layer
from atom_plugin.layers.expert_weights import ExpertReader
from atom_plugin.layers.mlp import GatedMLP, SigmoidGated
from atom_plugin.layers.moe import MixtureOfExperts
from atom_plugin.models.qwen3_5 import Qwen35


class Qwen35Moe(Qwen35):
    def mlp(self, name: str, layer: int) -> Layer:
        config, build, hidden_size = self.config, self.build, self.hidden_size
        skipped = (layer + 1) % config.get("decoder_sparse_step", 1)
        count = config["num_experts"]
        if not count or skipped or layer in config.get("mlp_only_layers", []):
            return super().mlp(name, layer)
        name, size = f"{name}.mlp", config["shared_expert_intermediate_size"]
        reader = ExpertReader(build, count, hidden_size, config["moe_intermediate_size"])
        shared = GatedMLP(build, f"{name}.shared_expert", hidden_size, size)
        return MixtureOfExperts(
            build,
            build.router_weights(f"{name}.gate", count, hidden_size),
            Routing(config["num_experts_per_tok"], renormalize=config.get("norm_topk_prob", True)),
            reader.read(f"{name}.experts"),
            SigmoidGated(build, f"{name}.shared_expert_gate", hidden_size, shared),
        )
