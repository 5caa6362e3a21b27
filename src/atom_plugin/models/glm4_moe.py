"""GLM-4.5 and its kin."""

from atom_plugin.layers.attention import SelfAttention
from atom_plugin.models.grouped_moe import GroupedMoe


class Glm4Moe(GroupedMoe):
    rotates_part_of_a_head = True

    def attention(self, name: str, layer: int) -> SelfAttention:
        return self.grouped_attention(
            name,
            qkv_bias=self.config.get("attention_bias", False),
            head_norm_eps=self.eps if self.config.get("use_qk_norm") else None,
        )
