"""Mixtral: Mistral with experts."""

from atom_plugin.kernels.interface import Routing
from atom_plugin.layers.expert_weights import ExpertReader
from atom_plugin.layers.moe import MixtureOfExperts
from atom_plugin.models.decoder import MLP
from atom_plugin.models.mistral import Mistral


class Mixtral(Mistral):
    def mlp(self, name: str, layer: int) -> MLP:
        count = self.config.either("num_local_experts", "num_experts")
        renamed = f"{name}.mlp.gate.weight" in self.build.checkpoint  # by transformers 5
        name = f"{name}.mlp" if renamed else f"{name}.block_sparse_moe"
        reader = ExpertReader(self.build, count, self.hidden, self.config["intermediate_size"])
        return MixtureOfExperts(
            self.build,
            self.build.scorer(f"{name}.gate", count, self.hidden),
            Routing(self.config["num_experts_per_tok"]),
            reader.read(f"{name}.experts", parts=("w1", "w3", "w2")),
        )
