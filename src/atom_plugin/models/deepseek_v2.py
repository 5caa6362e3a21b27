"""DeepSeek-V2: V3's attention, with softmax routing."""

from atom_plugin.kernels.interface import Routing
from atom_plugin.models.deepseek_v3 import DeepseekV3


class DeepseekV2(DeepseekV3):
    def routing(self, name: str) -> Routing:
        config = self.config
        # Its implementations disagree on what norm_topk_prob does, and no release sets it.
        config.require(scoring_func="softmax", norm_topk_prob=False)
        top_k, scale = config["num_experts_per_tok"], config["routed_scaling_factor"]
        if config["topk_method"] == "greedy":
            config.accept("n_group", "topk_group")
            return Routing(top_k, False, scale)
        config.require(topk_method="group_limited_greedy")
        return Routing(top_k, False, scale, None, config["n_group"], config["topk_group"])
