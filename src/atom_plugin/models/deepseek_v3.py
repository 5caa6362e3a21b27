"""DeepSeek-V3, R1 and Kimi-K2: latent attention. With index_topk, as in V3.2, it is sparse."""

from torch import Tensor

from atom_plugin.errors import ConfigError
from atom_plugin.layers.block import Attention
from atom_plugin.layers.indexer import Indexer, IndexerConfig, topk_indices
from atom_plugin.layers.mla import LatentAttention, MlaConfig
from atom_plugin.layers.rope import yarn_mscale
from atom_plugin.models.grouped_moe import GroupedMoe


class DeepseekV3(GroupedMoe):
    indexer_interleaves = False

    def configure(self) -> None:
        super().configure()
        config = self.config
        config.require(index_kpool=1, cli_factor=1, llama_4_scaling=None, rswa_window=None)
        config.require(swiglu_limit=None, num_hash_layers=0, mla_nope=False)
        # Our router's scores are always fp32, and a latent has no KV heads.
        config.accept("router_fp32", "num_key_value_heads", "index_share_for_mtp_iteration")
        self.head_dim = config["qk_rope_head_dim"]

    def attention(self, name: str, layer: int) -> Attention:
        config, rope, name = self.config, self.rope(), f"{name}.self_attn"
        mscale = 1.0
        if rope["rope_type"] != "default":
            mscale = yarn_mscale(rope, rope.get("mscale_all_dim", 0))
        mla = MlaConfig(
            hidden_size=self.hidden_size,
            num_heads=config["num_attention_heads"],
            q_lora_rank=config.get("q_lora_rank"),
            kv_lora_rank=config["kv_lora_rank"],
            qk_nope_head_dim=config["qk_nope_head_dim"],
            qk_rope_head_dim=config["qk_rope_head_dim"],
            v_head_dim=config["v_head_dim"],
            scale=(config["qk_nope_head_dim"] + config["qk_rope_head_dim"]) ** -0.5 * mscale**2,
            rms_norm_eps=self.rms_norm_eps,  # as in the hosts. transformers fixes it at 1e-6
            rope_interleave=config.get("rope_interleave", True),
            attention_bias=config.get("attention_bias", False),
            index_topk=config.get("index_topk"),
        )
        indexer = self._indexer(f"{name}.indexer", layer) if mla.index_topk else None
        return LatentAttention(self.build, name, mla, self.cos_sin(), indexer)

    def carried_into(self, layer: int) -> dict[str, Tensor]:
        index_topk = self.config.get("index_topk")
        if index_topk and self._reuses_selection(layer):
            return {"topk_indices": topk_indices(self.build, index_topk)}
        return {}

    def _indexer(self, name: str, layer: int) -> Indexer | None:
        config = self.config
        if self._reuses_selection(layer):
            if layer == 0:
                raise ConfigError("the first layer has no indexer before it to share")
            self.build.checkpoint.skip(f"{name}.")  # sharing can be turned on after training
            return None
        indexer = IndexerConfig(
            hidden_size=self.hidden_size,
            q_lora_rank=config["q_lora_rank"],
            index_n_heads=config["index_n_heads"],
            index_head_dim=config["index_head_dim"],
            index_topk=config["index_topk"],
            rope_interleave=config.get("indexer_rope_interleave", self.indexer_interleaves),
        )
        return Indexer(self.build, name, indexer, self.cos_sin())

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
