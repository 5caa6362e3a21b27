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
from atom_plugin.hosts.loading import HostedModel
from atom_plugin.kernels.interface import Plan
from atom_plugin.layers.state import PagedKV
from atom_plugin.models.loading import Source
from atom_plugin.speculation.drafter import PREFIX


def served_fields(model_config: Any) -> dict[str, Any]:
    fields = fields_of(model_config.hf_config)
    # vLLM unties any checkpoint that stores a head, even one that stores no other table.
    if getattr(model_config, "word_embeddings_untied_by_checkpoint", False):
        fields["tie_word_embeddings"] = True
    return fields


class AtomModel(HostedModel):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        from vllm.distributed import get_tp_group
        from vllm.model_executor.layers.attention import Attention

        from atom_plugin.hosts.vllm.model.attention import limits_of
        from atom_plugin.hosts.vllm.startup.speculation import asked_of

        super().__init__()
        config = vllm_config.model_config
        cache_dir = vllm_config.load_config.download_dir
        self.load(
            Source.at(config.model, served_fields(config), config.revision, cache_dir),
            config.dtype,
            vllm_config.cache_config.cache_dtype,
            limits_of(vllm_config),
            get_tp_group(),
            asked_of(vllm_config),
            cache_dir,
        )
        # These are never run. They tell vLLM what KV memory we need, and receive it.
        self.caches: dict[str, Any] = {}
        for name, state in self.state.items():
            spec = state.spec
            # A draft model catches up late, so vLLM must not let go of what its window has left.
            window = None if name.startswith(PREFIX) else spec.sliding_window
            self.caches[name] = Attention(
                num_heads=spec.heads,
                head_size=spec.head_dim,
                scale=spec.scale,
                num_kv_heads=spec.kv_heads,
                head_size_v=spec.cached_dim - spec.head_dim,
                per_layer_sliding_window=window,
                prefix=f"{prefix}.{name}.attn".removeprefix("."),
                kernel=state.kernel,
            )
            self.caches[name].kv_cache_torch_dtype = spec.cache_dtype
        self.attention = torch.nn.ModuleList(self.caches.values())  # where vLLM looks for them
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
            self.bind(self._memory_of)
            self._bound = True
        return self.decoder.forward(input_ids)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.decoder.logits(hidden_states)

    def check_caches(self) -> None:
        """Once vLLM has allocated them, and before it captures a graph."""
        for name, state in self.state.items():
            cache = KVCache.within(self.caches[name].kv_cache, state.spec)
            state.kernel = self.decoder.build.backend.for_cache(state.kernel, cache)

    def _memory_of(self, name: str, state: PagedKV) -> tuple[KVCache, Plan]:
        layer, plans = self.caches[name], get_forward_context().attn_metadata
        return KVCache.within(layer.kv_cache, state.spec), plans[layer.layer_name]
