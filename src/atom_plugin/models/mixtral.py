"""Mixtral: Mistral with experts."""

from atom_plugin.kernels.interface import Routing
from atom_plugin.layers.block import Layer
from atom_plugin.layers.expert_weights import ExpertReader
from atom_plugin.layers.moe import MixtureOfExperts
from atom_plugin.models.mistral import Mistral


class Mixtral(Mistral):
    def mlp(self, name: str, layer: int) -> Layer:
        count = self.config.either("num_local_experts", "num_experts")
        renamed = f"{name}.mlp.gate.weight" in self.build.checkpoint  # by transformers 5
        name = f"{name}.mlp" if renamed else f"{name}.block_sparse_moe"
        reader = ExpertReader(self.build, count, self.hidden_size, self.config["intermediate_size"])
        return MixtureOfExperts(
            self.build,
            self.build.router_weights(f"{name}.gate", count, self.hidden_size),
            self.routing(name, count),
            reader.read(f"{name}.experts"),
        )

    def routing(self, name: str, num_experts: int) -> Routing:
        return Routing(self.config["num_experts_per_tok"])
