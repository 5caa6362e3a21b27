"""A hybrid's recurrent state, as vLLM sees it: one flat slot a layer, which it only copies."""

from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from atom_plugin.contract import RecurrentCache
from atom_plugin.hosts.vllm.model.attention import AtomStateBackend
from atom_plugin.hosts.vllm.seams import BEFORE_0_35
from atom_plugin.layers.state import RecurrentState


class StateLayer(torch.nn.Module, MambaBase):
    """It is never run. It tells vLLM what memory we need, and receives it."""

    def __init__(self, state: RecurrentState, name: str, vllm_config: Any) -> None:
        super().__init__()
        self.kernel, self.layer_name, self._size = state.kernel, name, state.spec.slot_size
        self._cache_config = vllm_config.cache_config
        self.kv_cache = (torch.tensor([]),)
        vllm_config.compilation_config.static_forward_context[name] = self

    @property
    def cache(self) -> RecurrentCache:
        return RecurrentCache(self.kv_cache[0], self._cache_config.mamba_block_size)

    @property
    def mamba_type(self) -> MambaAttentionBackendEnum:
        return MambaAttentionBackendEnum.GDN_ATTN

    def get_state_shape(self) -> tuple[tuple[int]]:
        return ((self._size,),)

    def get_state_dtype(self) -> tuple[torch.dtype]:
        return (torch.float32,)

    def get_attn_backend(self) -> type:
        return AtomStateBackend

    # vLLM would keep a whole state for each draft. Ours wait in the slot.
    if BEFORE_0_35:

        def get_kv_cache_spec(self, vllm_config: Any) -> Any:
            return replace(super().get_kv_cache_spec(vllm_config), num_speculative_blocks=0)

    else:

        def get_kv_cache_config(self, vllm_config: Any) -> Any:
            return MambaManager.layer_config(
                super().get_kv_cache_config(vllm_config).spec,
                enable_prefix_caching=self._cache_config.enable_prefix_caching,
                num_speculative_blocks=0,
            )
