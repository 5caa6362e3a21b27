"""vLLM's real ROCm classes under ours, with only the device queries answered here."""

import pkgutil

import pytest
import torch

from atom_plugin.errors import AtomError
from atom_plugin.hosts.seams import Field
from tests.hosts.start_vllm import resolve


def _resolve(model, flags=""):
    from vllm import ModelRegistry
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.attention.selector import get_attn_backend

    from atom_plugin.kernels import selection

    config = resolve(model, flags)
    with set_current_vllm_config(config):
        attention = get_attn_backend(128, torch.bfloat16, "auto")
    worker = pkgutil.resolve_name(config.parallel_config.worker_cls)
    built = worker(config, local_rank=0, rank=0, distributed_init_method="unused")
    model_class, _ = ModelRegistry.resolve_model_cls(["LlamaForCausalLM"], config.model_config)
    return {
        "platform": [each.__name__ for each in type(current_platform).__mro__[:2]],
        "device": (config.device_config.device_type, current_platform.dist_backend),
        "worker": (type(built).__name__, worker.__bases__[-1].__module__),
        "model": model_class.__name__,
        "scheduler": config.scheduler_config.get_scheduler_cls().__name__,
        "async": config.scheduler_config.async_scheduling,
        "attention": attention.__name__,
        "capturable": attention.get_builder_cls().get_cudagraph_support(config, None).name,
        "compilation": config.compilation_config.mode.name,
        "graphs": config.compilation_config.cudagraph_mode.name,
        "captures": bool(config.compilation_config.cudagraph_capture_sizes),
        "extensible": config.cache_config.enable_extensible_kv_cache,
        "kernels": (selection.backend().name, selection.backend().isa),
    }


def test_a_gpu_is_taken_without_a_flag(on_rocm, llama):
    assert on_rocm(_resolve, llama) == {
        "platform": ["AtomGpuPlatform", "RocmPlatform"],
        "device": ("cuda", "nccl"),
        "worker": ("AtomGpuWorker", "vllm.v1.worker.gpu_worker"),
        "model": "AtomGpuModel",
        "scheduler": "AtomScheduler",
        "async": True,
        "attention": "AtomGpuAttentionBackend",
        "capturable": "UNIFORM_BATCH",
        "compilation": "NONE",
        "graphs": "FULL_DECODE_ONLY",
        "captures": True,
        "extensible": False,
        "kernels": ("triton", "gfx942"),  # AITER is not on the path
    }


@pytest.mark.parametrize(
    "field",
    [
        "parallel_state:GroupCoordinator.device_communicator",
        "device_communicators.cuda_communicator:CudaCommunicator.aiter_ar_comm",
        "device_communicators.aiter_custom_all_reduce:AiterCustomAllreduce.aiter_ca",
    ],
)
def test_aiters_all_reduce_is_where_we_look(on_rocm, field):
    """Were it moved, we would only stop fusing it with the norm."""
    assert on_rocm(Field.fault, Field(f"vllm.distributed.{field}", reason="")) is None


def test_eager_mode_captures_nothing(on_rocm, llama):
    assert on_rocm(_resolve, llama, "--enforce-eager")["graphs"] == "NONE"


@pytest.mark.parametrize("flag", ["--enable-prompt-embeds", "--enable-extensible-kv-cache"])
def test_refusals_hold(on_rocm, llama, flag):
    with pytest.raises(AtomError, match=f"drop {flag}"):
        on_rocm(_resolve, llama, flag)
