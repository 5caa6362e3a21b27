"""Our model under vLLM's GPU runner, which runs it with no KV cache and then with two."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from atom_plugin.contract import KVCache, Limits, RecurrentCache
from atom_plugin.hosts.vllm.model.wrapper import AtomModel
from atom_plugin.kernels.gpu import PagedGpuOp
from atom_plugin.kernels.interface import Plan
from atom_plugin.layers.state import PagedKV, RecurrentState
from atom_plugin.models.loading import Source


class AtomGpuModel(AtomModel):
    _plan: object = None

    def build(self, vllm_config: Any, prefix: str) -> Source:
        with torch.device("cpu"):  # the back end moves each weight once it is in its final shape
            return super().build(vllm_config, prefix)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        # A missing draft is -1, which vLLM's sampler must still see.
        if self.speculator and input_ids is not None:
            input_ids = input_ids.clamp(min=0)
        return super().forward(input_ids, positions, intermediate_tensors, inputs_embeds)

    def _attention_backend(self) -> type | None:
        from atom_plugin.hosts.vllm.gpu.attention import AtomHybridAttentionBackend

        return AtomHybridAttentionBackend if self.decoder.recurrent_state else None

    @contextlib.contextmanager
    def _bound_for(self, plans: Any, tokens: int) -> Iterator[None]:
        if not plans:
            # vLLM is measuring memory. Attention does not run, so we hold what it would allocate.
            build, self._plan = self.decoder.build, None
            for buffer in build.buffers:  # Its unwritten output would reach the sampler.
                buffer.zero_()
            self.bind(functools.partial(_no_memory, tokens, build.backend.device))
            self.decoder.bind_recurrent(functools.partial(_no_slots, tokens, build.backend.device))
            states: tuple[Any, ...] = (*self.state.values(), *self.decoder.recurrent_state.values())
            kernels = (cast(PagedGpuOp, state.kernel) for state in states)
            largest = max(kernel.workspace_bytes(build.limits) for kernel in kernels)
            _workspace = torch.empty(largest, dtype=torch.uint8, device=build.backend.device)
        elif (plan := plans[self.attention[0].layer_name]) is not self._plan:
            # The first cache only serves to measure the graphs. New plans come with the second.
            self._plan = plan
            self._bind_memory()
        yield


def _no_memory(
    tokens: int, device: torch.device, _name: str, state: PagedKV
) -> tuple[KVCache, Plan]:
    """Under a new plan every token is padding, so the rest runs."""
    spec = state.spec
    shape = 1, spec.kv_heads, 16, spec.cached_dim
    block = torch.zeros(shape, dtype=spec.cache_dtype, device=device)
    plan = state.kernel.new_plan(Limits(tokens, sequences=1, context=1))
    return KVCache.within(block, spec), plan


def _no_slots(
    tokens: int, device: torch.device, _name: str, state: RecurrentState
) -> tuple[RecurrentCache, Plan]:
    slot = torch.zeros((1, state.spec.slot_size), dtype=torch.float32, device=device)
    return RecurrentCache(slot), state.kernel.new_plan(Limits(tokens, sequences=1, context=1))
