"""vLLM's attention interface over ours. Our models use only its cache and its plans."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from atom_plugin.contract import AttentionSpec, Batch, KVCache, Limits
from atom_plugin.hosts.features import Feature, refuse
from atom_plugin.kernels import selection
from atom_plugin.kernels.interface import CacheWriter, Plan


def limits_of(config: Any) -> Limits:
    scheduler = config.scheduler_config
    return Limits(
        scheduler.max_num_batched_tokens,
        scheduler.max_num_seqs,
        config.model_config.max_model_len,
        config.num_speculative_tokens,
    )


class AtomAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["AtomAttention"]:
        return AtomAttention

    @staticmethod
    def get_builder_cls() -> type["PlanBuilder"]:
        return PlanBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return selection.backend().name == "cpu"


class PlanBuilder(AttentionMetadataBuilder):
    """vLLM's attention metadata is our plan: one for a group of layers, updated each step."""

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        self._plan: Plan = getattr(layer, "impl", layer).kernel.new_plan(limits_of(vllm_config))

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **kwargs: Any) -> Plan:
        step = common_attn_metadata
        self._plan.update(
            Batch(
                step.query_start_loc,
                step.seq_lens,
                step.positions,
                step.block_table_tensor,
                step.slot_mapping,
                step.max_query_len,
                step.query_start_loc_cpu,
                step.seq_lens_cpu_upper_bound,
            )
        )
        return self._plan


class GraphPlanBuilder(PlanBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH


class AtomStateBackend(AtomAttentionBackend):
    """For recurrent layers."""

    @classmethod
    def is_ssm(cls) -> bool:
        return True

    @staticmethod
    def get_builder_cls() -> type[PlanBuilder]:
        return GraphPlanBuilder


class AtomAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        kernel: CacheWriter | None = None,  # a model of ours has its own
        **options: Any,
    ) -> None:
        refuse(
            {
                Feature.ALIBI: alibi_slopes is not None,
                Feature.SOFT_CAPPING: bool(logits_soft_cap),
                Feature.ATTENTION_VARIANT: kv_sharing_target_layer_name is not None
                or any(option is not None for option in options.values()),
            }
        )
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, scale, kv_cache_dtype
        dtype = torch.get_default_dtype()  # the model's, while vLLM builds it
        self._spec = AttentionSpec(num_heads, num_kv_heads, head_size, scale, dtype, sliding_window)
        self.kernel: Any = kernel or selection.backend().attention(self._spec)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Plan | None,
        output: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """A fallback model's attention. It has done its own rotation."""
        if attn_metadata is None:  # vLLM is measuring memory
            return output.zero_()
        q, k, v = (x.flatten(1) for x in (query, key, value))
        cache = KVCache.within(kv_cache, self._spec)
        self.kernel.rotate_and_cache(q, k, v, None, cache, attn_metadata)
        self.kernel.run(output.view(q.shape), q, cache, attn_metadata)
        return output
