"""Our attention, declared fit for vLLM's decode graphs."""

from typing import Any

from atom_plugin.hosts.vllm.model.attention import (
    AtomAttentionBackend,
    GraphPlanBuilder,
    PlanBuilder,
)


class AtomGpuAttentionBackend(AtomAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[PlanBuilder]:
        return GraphPlanBuilder


class AtomHybridAttentionBackend(AtomGpuAttentionBackend):
    """A hybrid's blocks grow until one holds a state. vLLM then cuts them into these for us."""

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any) -> list[int]:
        return [16]
