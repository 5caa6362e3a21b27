"""What DeepSeek and GLM share: routing within groups, shared experts, leading dense layers."""

from dataclasses import replace

import torch

from atom_plugin.kernels.interface import Routing
from atom_plugin.layers.block import Layer
from atom_plugin.layers.expert_weights import ExpertReader
from atom_plugin.layers.mlp import GatedMLP
from atom_plugin.layers.moe import MixtureOfExperts
from atom_plugin.models.family import Family


class GroupedMoe(Family):
    def configure(self) -> None:
        config = self.config
        config.require(mlp_bias=False, moe_layer_freq=1)
        config.accept("intermediate_size", "first_k_dense_replace")  # which not every layout needs
        self.skip_mtp_layers(
            config.get("num_nextn_predict_layers", config.get("num_mtp_layers", 0))
        )

    def routing(self, name: str) -> Routing:
        config, checkpoint = self.config, self.build.checkpoint
        config.require(scoring_func="sigmoid", topk_method="noaux_tc")
        bias = checkpoint.view(f"{name}.e_score_correction_bias", config["n_routed_experts"])
        return Routing(
            config["num_experts_per_tok"],
            renormalize=config["norm_topk_prob"],
            scale=config["routed_scaling_factor"],
            correction_bias=checkpoint.load(bias, torch.float32),
            n_group=config["n_group"],
            topk_group=config["topk_group"],
        )

    def mlp(self, name: str, layer: int) -> Layer:
        config, build, name = self.config, self.build, f"{name}.mlp"
        kind = config.of_layer("mlp_layer_types", layer, ("dense", "sparse"))
        if kind == "dense" or (not kind and layer < config["first_k_dense_replace"]):
            return GatedMLP(build, name, self.hidden_size, config["intermediate_size"])
        count, inner = config["n_routed_experts"], config["moe_intermediate_size"]
        router = build.router_weights(f"{name}.gate", count, self.hidden_size)
        routing = self.routing(f"{name}.gate")
        reader = ExpertReader(build, count, self.hidden_size, inner)
        routed, shared = f"{name}.experts", f"{name}.shared_experts"
        width = config.get("n_shared_experts", 0)
        if width and reader.can_join(routed, shared, width):
            experts = reader.joined(reader.read(routed), shared, width)
            return MixtureOfExperts(build, router, replace(routing, shared=width), experts)
        apart = GatedMLP(build, shared, self.hidden_size, width * inner) if width else None
        return MixtureOfExperts(build, router, routing, reader.read(routed), apart)
