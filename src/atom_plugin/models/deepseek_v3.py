"""DeepSeek-V3, R1 and Kimi-K2: latent attention. With index_topk, as in V3.2, it is sparse."""

from atom_plugin.errors import ConfigError
from atom_plugin.layers.builder import Builder
from atom_plugin.layers.indexer import Indexer, IndexerShape
from atom_plugin.layers.latent import LatentAttention, LatentShape
from atom_plugin.layers.rotary import yarn_gain
from atom_plugin.models.config import Config
from atom_plugin.models.grouped_moe import GroupedMoe


class DeepseekV3(GroupedMoe):
    indexer_interleaves = False

    def __init__(self, config: Config, build: Builder) -> None:
        config.require(index_kpool=1, cli_factor=1, llama_4_scaling=None, rswa_window=None)
        config.require(swiglu_limit=None, num_hash_layers=0, mla_nope=False)
        # Our router's scores are always fp32, and a latent has no KV heads.
        config.accept("router_fp32", "num_key_value_heads", "index_share_for_mtp_iteration")
        super().__init__(config.replaced(head_dim=config["qk_rope_head_dim"]), build)

    def attention(self, name: str, layer: int) -> LatentAttention:
        config, rope, name = self.config, self.config.rope(), f"{name}.self_attn"
        plain, rotated = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        scaled = rope["rope_type"] != "default"
        gain = yarn_gain(rope, rope.get("mscale_all_dim", 0) * scaled)
        shape = LatentShape(
            self.hidden,
            config["num_attention_heads"],
            config.get("q_lora_rank"),
            config["kv_lora_rank"],
            plain,
            rotated,
            config["v_head_dim"],
            scale=(plain + rotated) ** -0.5 * gain**2,
            eps=self.eps,  # as in every serving engine. transformers fixes it at 1e-6
            interleaved=config.get("rope_interleave", True),
            bias=config.get("attention_bias", False),
            top=config.get("index_topk"),
        )
        indexer = self._indexer(f"{name}.indexer", layer) if shape.top is not None else None
        return LatentAttention(self.build, name, shape, self.rotary, indexer)

    def _indexer(self, name: str, layer: int) -> Indexer | None:
        config = self.config
        if self._reuses_selection(layer):
            if layer == 0:
                raise ConfigError("config.json: the first layer has no indexer before it to share")
            self.build.checkpoint.skip(f"{name}.")  # sharing can be turned on after training
            return None
        sizes = config["q_lora_rank"], config["index_n_heads"], config["index_head_dim"]
        interleaved = config.get("indexer_rope_interleave", self.indexer_interleaves)
        shape = IndexerShape(self.hidden, *sizes, config["index_topk"], interleaved)
        return Indexer(self.build, name, shape, self.rotary)

    def _reuses_selection(self, layer: int) -> bool:
        """The hosts each prefer another of these keys, so those that are given must agree."""
        config, reuses = self.config, {}
        for key in ("indexer_types", "index_topk_pattern"):
            if kind := config.of_layer(key, layer, ("full", "shared", "F", "S")):
                reuses[key] = kind in ("shared", "S")
        frequency, offset = config.get("index_topk_freq", 1), config.get(
            "index_skip_topk_offset", 2
        )
        if frequency > 1 and "index_topk_pattern" not in reuses:
            reuses["index_topk_freq"] = max(layer - offset + 1, 0) % frequency != 0
        if not config.get("use_index_cache", True):
            reuses["use_index_cache"] = False
        if len(set(reuses.values())) > 1:
            raise ConfigError(
                f"config.json: {' and '.join(reuses)} disagree on whether layer {layer} reuses an"
                " earlier layer's selection of keys"
            )
        return any(reuses.values())
