"""Ministral-3: Mistral, with queries that grow with their position, as in Llama 4."""

import functools
from typing import Any

import torch
from torch import Tensor

from atom_plugin.layers.block import Attention
from atom_plugin.models.config import Config
from atom_plugin.models.llama import Llama


class Ministral3(Llama):
    def attention(self, name: str, layer: int) -> Attention:
        self.config.require(layer_types=None, ada_rms_norm_t_cond=False)
        spec = self.attention_spec(name, sliding_window=self.config.get("sliding_window"))
        return self.gqa(name, spec, query_scales=self._query_scales)

    def rope(self, layer_type: str | None = None) -> dict[str, Any]:
        rope = self.config.rope()
        rope.pop("llama_4_scaling_beta", None)
        return rope

    @functools.cached_property
    def _query_scales(self) -> Tensor | None:
        rope, context = Config(self.config.rope()), self.build.limits.context
        if scaling := self.config.get("llama_4_scaling"):  # as vLLM reads Mistral's params.json
            beta, period = Config(scaling)["beta"], scaling["original_max_position_embeddings"]
        else:
            beta, period = rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
        if context <= period:
            return None
        periods = torch.arange(context, dtype=torch.float32)[:, None] // period
        return (1 + beta * periods.log1p()).to(self.build.backend.device)
