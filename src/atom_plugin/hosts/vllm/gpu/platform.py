"""The platform that vLLM runs on when the plugin is active and there is a GPU."""

import os
from typing import TYPE_CHECKING, Any

import torch

from atom_plugin import activation
from atom_plugin.hosts.features import Feature, refuse
from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.vllm import SCHEDULER
from atom_plugin.hosts.vllm.startup import refusals

if torch.version.hip:
    from vllm.platforms.rocm import RocmPlatform as StockPlatform
else:
    from vllm.platforms.cuda import CudaPlatform as StockPlatform  # type: ignore[no-redef]

if TYPE_CHECKING:
    from vllm.config import VllmConfig

WORKER = "atom_plugin.hosts.vllm.gpu.worker.AtomGpuWorker"
_EXTENSIBLE = "--enable-extensible-kv-cache"
SEAMS = (
    Seam("vllm.config:CUDAGraphMode.FULL_DECODE_ONLY", "we capture whole decode steps"),
    Seam("vllm.config:CacheConfig.enable_extensible_kv_cache", "our KV cache must keep its size"),
)


class AtomGpuPlatform(StockPlatform):
    """vLLM keeps its runner, sampler and groups. For a model that is handed over, it keeps all."""

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        super().apply_config_platform_defaults(vllm_config)
        if activation.mode() != "full":
            return
        compilation, cache = vllm_config.compilation_config, vllm_config.cache_config
        compilation.mode = CompilationMode.NONE
        if compilation.cudagraph_mode != CUDAGraphMode.NONE:
            compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        # It would be sized after the graphs are captured, and a cache's size picks its kernels.
        refuse({Feature.KV_LAYOUT: cache.enable_extensible_kv_cache and _EXTENSIBLE})
        cache.enable_extensible_kv_cache = False

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        if activation.mode() == "full":
            refusals.check_config(vllm_config)
            refusals.name_ours(vllm_config.parallel_config, "worker_cls", WORKER)
        if activation.mode() != "off":
            refusals.name_ours(vllm_config.scheduler_config, "scheduler_cls", SCHEDULER)
            # Our scheduler fails a request whose logits are NaN, if vLLM's sampler counts them.
            os.environ.setdefault("VLLM_COMPUTE_NANS_IN_LOGITS", "1")
        super().check_and_update_config(vllm_config)
        # Counting the GPUs may have started the runtime, which does not survive a fork.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any
    ) -> str:
        if activation.mode() != "full":
            return super().get_attn_backend_cls(
                selected_backend, attn_selector_config, *args, **kwargs
            )
        refusals.check_attention(attn_selector_config)
        return "atom_plugin.hosts.vllm.gpu.attention.AtomGpuAttentionBackend"
