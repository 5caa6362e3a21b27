"""Any of our models, as vLLM sees one.

The API server imports this to inspect the class, so what only a worker needs is imported late.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from atom_plugin.contract import KVCache
from atom_plugin.errors import AtomError
from atom_plugin.hosts.hf_config import fields_of
from atom_plugin.hosts.ranks import HostRanks
from atom_plugin.hosts.vllm.refusals import FP8_CACHES
from atom_plugin.kernels import selection
from atom_plugin.models.registry import load_model
from atom_plugin.weights.files import locate
from atom_plugin.weights.index import index_files


def served_fields(model_config: Any) -> dict[str, Any]:
    fields = fields_of(model_config.hf_config)
    # vLLM unties any checkpoint that stores a head, even one that stores no other table.
    if getattr(model_config, "word_embeddings_untied_by_checkpoint", False):
        fields["tie_word_embeddings"] = True
    return fields


class AtomModel(torch.nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        from vllm.distributed import get_tp_group
        from vllm.model_executor.layers.attention import Attention

        from atom_plugin.hosts.vllm.attention import limits_of

        super().__init__()
        config = vllm_config.model_config
        self.decoder = load_model(
            config.architecture,
            served_fields(config),
            index_files(
                locate(config.model, config.revision, vllm_config.load_config.download_dir)
            ),
            config.dtype,
            selection.backend(),
            limits_of(vllm_config),
            HostRanks(get_tp_group()),
            vllm_config.cache_config.cache_dtype in FP8_CACHES,
        )
        # These are never run. They tell vLLM what KV memory we need, and receive it.
        self.caches: Any = torch.nn.ModuleList()
        for index, layer in enumerate(self.decoder.attention_layers):
            spec = layer.spec
            cache = Attention(
                *(spec.heads, spec.head_dim, spec.scale, spec.kv_heads),
                head_size_v=spec.cached_dim - spec.head_dim,
                per_layer_sliding_window=spec.window,
                prefix=f"model.layers.{index}.self_attn.attn",
                kernel=layer.kernel,
            )
            cache.kv_cache_torch_dtype = spec.cache_dtype
            self.caches.append(cache)
        self._loaded = self._bound = False

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """We have read the checkpoint ourselves, so vLLM's lazy stream is never started."""
        if self._loaded:
            raise AtomError("weight updates are not supported through the plugin")
        self._loaded = True

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        raise AtomError("prompt embeddings are not supported through the plugin")

    def forward(self, input_ids: Tensor, positions: Tensor, **kwargs: Any) -> Tensor:
        if not self._bound:
            self._bind()
        return self.decoder.forward(input_ids)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.decoder.logits(hidden_states)

    def _bind(self) -> None:
        plans = get_forward_context().attn_metadata
        layers = zip(self.caches, self.decoder.attention_layers, strict=True)
        self.decoder.bind(
            [(KVCache.within(c.kv_cache, own.spec), plans[c.layer_name]) for c, own in layers]
        )
        self._bound = True
