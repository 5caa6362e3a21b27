"""Our attention, declared fit for vLLM's decode graphs."""

from vllm.v1.attention.backend import AttentionCGSupport

from atom_plugin.hosts.vllm.model.attention import AtomAttentionBackend, PlanBuilder


class GraphPlanBuilder(PlanBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH


class AtomGpuAttentionBackend(AtomAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[PlanBuilder]:
        return GraphPlanBuilder
