"""What DeepSeek and GLM share: routing within groups, shared experts, leading dense layers."""

from dataclasses import replace

import torch

from atom_plugin.kernels.interface import Routing
from atom_plugin.layers.builder import Builder
from atom_plugin.layers.expert_weights import ExpertReader
from atom_plugin.layers.mlp import GatedMLP
from atom_plugin.layers.moe import MixtureOfExperts
from atom_plugin.models.config import Config
from atom_plugin.models.decoder import MLP, Decoder


class GroupedMoe(Decoder):
    def __init__(self, config: Config, build: Builder) -> None:
        config.require(mlp_bias=False, moe_layer_freq=1)
        super().__init__(config, build)
        config.accept("intermediate_size", "first_k_dense_replace")  # which not every layout needs
        # The layers after the last predict further tokens, for speculation.
        for extra in range(config.get("num_nextn_predict_layers", config.get("num_mtp_layers", 0))):
            build.checkpoint.skip(f"model.layers.{config['num_hidden_layers'] + extra}.")

    def routing(self, name: str) -> Routing:
        config, checkpoint = self.config, self.build.checkpoint
        config.require(scoring_func="sigmoid", topk_method="noaux_tc")
        bias = checkpoint.view(f"{name}.e_score_correction_bias", config["n_routed_experts"])
        return Routing(
            config["num_experts_per_tok"],
            normalise=config["norm_topk_prob"],
            scale=config["routed_scaling_factor"],
            sigmoid_bias=checkpoint.load(bias, torch.float32),
            groups=config["n_group"],
            groups_kept=config["topk_group"],
        )

    def mlp(self, name: str, layer: int) -> MLP:
        config, build, name = self.config, self.build, f"{name}.mlp"
        kind = config.of_layer("mlp_layer_types", layer, ("dense", "sparse"))
        if kind == "dense" or (not kind and layer < config["first_k_dense_replace"]):
            return GatedMLP(build, name, self.hidden, config["intermediate_size"])
        count, inner = config["n_routed_experts"], config["moe_intermediate_size"]
        router = build.scorer(f"{name}.gate", count, self.hidden)
        routing, reader = self.routing(f"{name}.gate"), ExpertReader(
            build, count, self.hidden, inner
        )
        routed, shared = f"{name}.experts", f"{name}.shared_experts"
        width = config.get("n_shared_experts", 0)
        if width and reader.can_join(routed, shared, width):
            experts = reader.joined(reader.read(routed), shared, width)
            return MixtureOfExperts(build, router, replace(routing, shared=width), experts)
        apart = GatedMLP(build, shared, self.hidden, width * inner) if width else None
        return MixtureOfExperts(build, router, routing, reader.read(routed), apart)
