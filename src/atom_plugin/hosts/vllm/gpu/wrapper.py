"""Our model under vLLM's GPU runner, which runs it with no KV cache and then with two."""

import functools
from typing import Any, cast

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from atom_plugin.contract import KVCache, Limits
from atom_plugin.hosts.vllm.model.wrapper import AtomModel
from atom_plugin.kernels.gpu import PagedGpuOp
from atom_plugin.kernels.interface import Plan
from atom_plugin.layers.state import PagedKV


class AtomGpuModel(AtomModel):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        with torch.device("cpu"):  # the back end moves each weight once it is in its final shape
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._plan: object = None

    def forward(self, input_ids: Tensor, positions: Tensor, **kwargs: Any) -> Tensor:
        if self.speculator:  # A missing draft is -1, which vLLM's sampler must still see.
            input_ids = input_ids.clamp(min=0)
        plans = get_forward_context().attn_metadata
        if not plans:
            self._plan = None
            return self._measured_forward(input_ids)
        if (plan := plans[self.attention[0].layer_name]) is not self._plan:
            # The first cache only serves to measure the graphs. New plans come with the second.
            self._plan = plan
            self.bind(self._memory_of)
        return self.decoder.forward(input_ids)

    def _measured_forward(self, input_ids: Tensor) -> Tensor:
        """vLLM is measuring memory. Attention does not run, so we hold what it would allocate."""
        self.bind(functools.partial(_no_memory, input_ids))
        kernels = (cast(PagedGpuOp, state.kernel) for state in self.state.values())
        largest = max(kernel.workspace_bytes(self.decoder.build.limits) for kernel in kernels)
        _workspace = input_ids.new_empty(largest, dtype=torch.uint8)
        return self.decoder.forward(input_ids)


def _no_memory(input_ids: Tensor, _name: str, state: PagedKV) -> tuple[KVCache, Plan]:
    """Under a new plan every token is padding, so the rest runs."""
    spec = state.spec
    block = input_ids.new_zeros((1, spec.kv_heads, 16, spec.cached_dim), dtype=spec.cache_dtype)
    plan = state.kernel.new_plan(Limits(len(input_ids), sequences=1, context=1))
    return KVCache.within(block, spec), plan
