"""The last step of start-up: is what vLLM has built really ours?"""

from typing import Any

from vllm.distributed import get_pp_group, get_tp_group

from atom_plugin.hosts import loading
from atom_plugin.hosts.vllm import HOST
from atom_plugin.hosts.vllm.model.attention import AtomAttentionBackend
from atom_plugin.hosts.vllm.model.wrapper import AtomModel
from atom_plugin.hosts.vllm.scheduler import AtomScheduler
from atom_plugin.hosts.vllm.startup import parallelism


def check_caches(model: Any) -> None:
    if isinstance(model, AtomModel):
        model.check_caches()


def verify_and_announce(config: Any, model: Any) -> None:
    parts: dict[str, tuple[type, type]] = {
        "scheduler": (config.scheduler_config.get_scheduler_cls(), AtomScheduler)
    }
    for name, layer in config.compilation_config.static_forward_context.items():
        if hasattr(layer, "get_attn_backend"):
            parts[f"attention of {name}"] = layer.get_attn_backend(), AtomAttentionBackend
    sizes = parallelism.parallelism_of(config)
    rank = get_pp_group().rank_in_group * sizes.tp_size + get_tp_group().rank_in_group
    index = parallelism.local_index(config, rank % config.parallel_config.local_world_size)
    loading.verify_and_announce(HOST, model, config.model_config, parts, sizes, index)
