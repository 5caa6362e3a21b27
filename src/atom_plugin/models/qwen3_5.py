"""Qwen3.5: gated delta nets, and in every few layers attention with a gate on its output."""

from typing import Any

from atom_plugin.layers.block import Attention, Layer
from atom_plugin.layers.delta_net import GatedDeltaNet
from atom_plugin.layers.mlp import GatedMLP
from atom_plugin.models import hybrid
from atom_plugin.models.config import Config
from atom_plugin.models.family import Family


class Qwen35(Family):
    has_partial_rope = True
    norm_weight_offset = 1.0
    unused_prefixes = ("mtp.",)
    interleaves_projections = False

    def configure(self) -> None:
        config = self.config
        config.require(attn_output_gate=True, mtp_use_dedicated_embeddings=False)
        config.accept("mtp_num_hidden_layers", "mlp_only_layers", "intermediate_size")
        if config.get("output_gate_type") != "swish":  # which is SiLU's other name
            config.require(output_gate_type="silu")

    def attention(self, name: str, layer: int) -> Attention:
        if hybrid.is_recurrent(self.config, layer):
            return GatedDeltaNet(
                self.build,
                f"{name}.linear_attn",
                self.hidden_size,
                hybrid.delta_net_spec(self.config, self.build.dtype),
                self.rms_norm_eps,
                self.interleaves_projections,
            )
        bias, spec = self.config.get("attention_bias", False), self.attention_spec(name)
        return self.gqa(
            name,
            spec,
            qkv_bias=bias,
            o_bias=bias,
            qk_norm=self.per_head_qk_norm(name),
            output_gate=True,
            rope_axes=self.rope_axes(),
        )

    def mlp(self, name: str, layer: int) -> Layer:
        size = self.config["intermediate_size"]
        return GatedMLP(self.build, f"{name}.mlp", self.hidden_size, size)

    def rope(self, layer_type: str | None = None) -> dict[str, Any]:
        rope = super().rope()
        return {name: rope[name] for name in rope.keys() - {"mrope_section", "mrope_interleaved"}}

    def rope_axes(self) -> list[int] | None:
        """Frequencies follow time, height and width in turn. In text the three are equal."""
        if not self.build.takes_images:
            return None
        rope = Config(super().rope())
        rope.require(mrope_interleaved=True)
        sections, pairs = rope.get("mrope_section", [11, 11, 10]), self.cos_sin().shape[1] // 2
        return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]
