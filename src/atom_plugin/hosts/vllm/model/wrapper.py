"""Any of our models, as vLLM sees one.

The API server imports this to inspect the class, so what only a worker needs is imported late.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.sequence import IntermediateTensors

from atom_plugin.contract import KVCache, RecurrentCache
from atom_plugin.errors import AtomError
from atom_plugin.hosts.hf_config import fields_of
from atom_plugin.hosts.loading import HostedModel
from atom_plugin.kernels.interface import Plan
from atom_plugin.layers.state import PagedKV, RecurrentState
from atom_plugin.models.loading import Source
from atom_plugin.speculation.drafter import PREFIX


def served_fields(model_config: Any) -> dict[str, Any]:
    fields = fields_of(model_config.hf_config)
    # vLLM unties any checkpoint that stores a head, even one that stores no other table.
    if getattr(model_config, "word_embeddings_untied_by_checkpoint", False):
        fields["tie_word_embeddings"] = True
    return fields


class AtomModel(HostedModel):
    supports_pp = supports_lora = True
    # vLLM asks for these of a model that takes adapters. Our own manager needs neither.
    packed_modules_mapping: ClassVar[dict[str, list[str]]] = {}
    embedding_modules: ClassVar[dict[str, str]] = {}

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.build(vllm_config, prefix)

    def build(self, vllm_config: Any, prefix: str) -> Source:
        from vllm.distributed import get_ep_group, get_pp_group, get_tp_group
        from vllm.model_executor.layers.attention import Attention

        from atom_plugin.hosts.vllm.model.attention import limits_of
        from atom_plugin.hosts.vllm.model.recurrent import StateLayer
        from atom_plugin.hosts.vllm.startup import connectors, parallelism
        from atom_plugin.hosts.vllm.startup.speculation import asked_of
        from atom_plugin.hosts.vllm.startup.uses import uses_of

        config = vllm_config.model_config
        cache_dir = vllm_config.load_config.download_dir
        source = Source.at(config.model, served_fields(config), config.revision, cache_dir)
        self.load(
            source,
            config.dtype,
            vllm_config.cache_config.cache_dtype,
            limits_of(vllm_config),
            parallelism.parallelism_of(vllm_config).mesh(get_tp_group(), get_ep_group),
            parallelism.stage_layers(vllm_config)[get_pp_group().rank_in_group],
            asked_of(vllm_config),
            cache_dir,
            uses_of(vllm_config),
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
                attn_backend=self._attention_backend(),
                kernel=state.kernel,
            )
            self.caches[name].kv_cache_torch_dtype = spec.cache_dtype
        for name, recurrent in self.decoder.recurrent_state.items():
            layer_name = f"{prefix}.{name}".removeprefix(".")
            self.caches[name] = StateLayer(recurrent, layer_name, vllm_config)
        self.attention = torch.nn.ModuleList(self.caches.values())  # where vLLM looks for them
        self._loaded = self._bound = False
        self._has_connector = vllm_config.kv_transfer_config is not None
        self._is_transferred = connectors.leaves_the_server(vllm_config)
        return source

    def _attention_backend(self) -> type | None:
        """None is the platform's."""
        return None

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """We have read the checkpoint ourselves, so vLLM's lazy stream is never started."""
        if self._loaded:
            raise AtomError("weight updates are not supported through the plugin")
        self._loaded = True

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        raise AtomError("prompt embeddings are not supported through the plugin")

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        buffers = self.decoder.received.items()
        return IntermediateTensors(
            {name: x.new_zeros(batch_size, x.shape[1]) for name, x in buffers}
        )

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor | IntermediateTensors:
        step = get_forward_context()
        replicas = step.dp_metadata.num_tokens_across_dp_cpu.tolist() if step.dp_metadata else ()
        inputs: Any = input_ids if inputs_embeds is None else inputs_embeds
        if intermediate_tensors is not None:
            inputs = intermediate_tensors.tensors
        self.decoder.set_rope_positions(positions)
        with self._bound_for(step.attn_metadata, positions.shape[-1]), self._transferring(step):
            hidden = self.decoder.forward(inputs, replicas)
        if self.decoder.is_last:
            return hidden
        return IntermediateTensors(self.decoder.handed_on(len(hidden)))

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.decoder.logits(hidden_states)

    def check_caches(self) -> None:
        """Once vLLM has allocated them, and before it captures a graph."""
        for name, state in self.state.items():
            cache = self._cache_of(name, state)
            state.kernel = self.decoder.build.backend.for_cache(state.kernel, cache)

    @contextlib.contextmanager
    def _bound_for(self, plans: Any, tokens: int) -> Iterator[None]:
        if not self._bound:
            self._bind_memory()
            self._bound = True
        yield

    @contextlib.contextmanager
    def _transferring(self, step: Any) -> Iterator[None]:
        """Some connectors load and save as vLLM's own attention layers run, which ours do not."""
        connector = _busy_connector() if self._has_connector and step.attn_metadata else None
        if connector is None:
            yield
            return
        for layer in self.attention:
            connector.wait_for_layer_load(layer.layer_name)
        yield
        for layer in self.attention:
            name = layer.layer_name
            connector.save_kv_layer(name, layer.kv_cache, step.attn_metadata[name])

    def _bind_memory(self) -> None:
        self.bind(self._memory_of)
        self.decoder.bind_recurrent(self._slots_of)

    def _slots_of(self, name: str, _state: RecurrentState) -> tuple[RecurrentCache, Plan]:
        layer = self.caches[name]
        return layer.cache, get_forward_context().attn_metadata[layer.layer_name]

    def _cache_of(self, name: str, state: PagedKV) -> KVCache:
        cache = KVCache.within(self.caches[name].kv_cache, state.spec)
        return dataclasses.replace(cache, is_transferred=self._is_transferred)

    def _memory_of(self, name: str, state: PagedKV) -> tuple[KVCache, Plan]:
        plans = get_forward_context().attn_metadata
        return self._cache_of(name, state), plans[self.caches[name].layer_name]


def _busy_connector() -> Any:
    """None in a warm-up, or in a step that only keeps pace with other replicas."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

    if has_kv_transfer_group() and get_kv_transfer_group().has_connector_metadata():
        return get_kv_transfer_group()
    return None
