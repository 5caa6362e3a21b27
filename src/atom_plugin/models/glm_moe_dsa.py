"""GLM-5: DeepSeek-V3.2's architecture. From 5.2 on, most layers reuse an earlier selection."""

from atom_plugin.models.deepseek_v3 import DeepseekV3


class GlmMoeDsa(DeepseekV3):
    indexer_interleaves = True
