"""GLM-4.5 and its kin."""

from atom_plugin.layers.block import Attention
from atom_plugin.models.grouped_moe import GroupedMoe


class Glm4Moe(GroupedMoe):
    has_partial_rope = True

    def attention(self, name: str, layer: int) -> Attention:
        return self.gqa(
            name,
            self.attention_spec(name),
            qkv_bias=self.config.get("attention_bias", False),
            qk_norm=self.per_head_qk_norm(name) if self.config.get("use_qk_norm") else None,
        )
