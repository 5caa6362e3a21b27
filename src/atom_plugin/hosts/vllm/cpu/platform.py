"""The platform that vLLM runs on when the plugin is active."""

import os
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.platforms.cpu import CpuPlatform

from atom_plugin.hosts.hand_over import is_ours
from atom_plugin.hosts.vllm import SCHEDULER
from atom_plugin.hosts.vllm.startup import refusals

if TYPE_CHECKING:
    from vllm.config import VllmConfig

WORKER = "atom_plugin.hosts.vllm.cpu.worker.AtomWorker"
_BLOCK_SIZE = 32  # long enough to stream from memory, short enough for the prefix cache


class AtomPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # for the helpers that a fallback model compiles

    def is_sleep_mode_available(self) -> bool:
        return True  # so that it reaches our refusal, which names the flag

    @classmethod
    def import_kernels(cls) -> None:
        """We use none of vLLM's, and its official wheel has none for a CPU."""

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """No Triton kernel runs here."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        return []  # NIXL would confine the worker to one core of each node.

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.NONE
        compilation.custom_ops = ["none"]  # a fallback model runs on plain torch

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        """Runs more than once. The parent's demands Triton, and turns async scheduling off."""
        refusals.check_config(vllm_config)
        refusals.name_ours(vllm_config.parallel_config, "worker_cls", WORKER)
        refusals.name_ours(vllm_config.scheduler_config, "scheduler_cls", SCHEDULER)
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        vllm_config.profiler_config.torch_profiler_dump_cuda_time_total = False
        # vLLM would want a NUMA node for each rank, and hold cores back. The worker binds itself.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")

        cache, model = vllm_config.cache_config, vllm_config.model_config
        if envs.VLLM_CPU_KVCACHE_SPACE and cache.kv_cache_memory_bytes is None:
            cache.kv_cache_memory_bytes = envs.VLLM_CPU_KVCACHE_SPACE << 30
        if model is None:
            return
        if model.original_max_model_len is None and not sizes_own_cache(vllm_config):
            model.original_max_model_len = -1  # vLLM then lowers it to what fits
        if not is_ours(model.hf_config) or os.environ.get("ATOM_BACKEND"):
            # The model may use torch's threads, which do not survive a fork.
            os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = _BLOCK_SIZE
        if vllm_config.model_config and vllm_config.model_config.is_hybrid:
            from atom_plugin.hosts.vllm.model.attention import AtomAttentionBackend

            cls._align_hybrid_block_size(vllm_config, AtomAttentionBackend)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any
    ) -> str:
        refusals.check_attention(attn_selector_config)
        return "atom_plugin.hosts.vllm.model.attention.AtomAttentionBackend"


def sizes_own_cache(config: "VllmConfig") -> bool:
    """Whether the operator has said how large the KV cache is."""
    cache = config.cache_config
    sizes = cache.kv_cache_memory_bytes, cache.gpu_memory_utilization, cache.num_gpu_blocks_override
    return any(size is not None for size in sizes)
