"""GraniteMoE: Granite with experts."""

from atom_plugin.kernels.interface import Routing
from atom_plugin.layers.block import Layer
from atom_plugin.layers.expert_weights import ExpertReader
from atom_plugin.layers.moe import MixtureOfExperts
from atom_plugin.models.granite import Granite


class GraniteMoe(Granite):
    def mlp(self, name: str, layer: int) -> Layer:
        config, build, name = self.config, self.build, f"{name}.block_sparse_moe"
        config.require(shared_intermediate_size=0)
        count = config["num_local_experts"]
        reader = ExpertReader(build, count, self.hidden_size, config["intermediate_size"])
        if f"{name}.router.weight" in build.checkpoint:  # renamed by transformers 5
            router, experts = f"{name}.router", reader.read(f"{name}.experts")
        else:
            router = f"{name}.router.layer"
            experts = reader.fused(f"{name}.input_linear.weight", f"{name}.output_linear.weight")
        routing = Routing(config["num_experts_per_tok"], scale=self.update_scale)
        return MixtureOfExperts(
            build, build.router_weights(router, count, self.hidden_size), routing, experts
        )
