"""The last step of start-up: is what vLLM has built really ours?"""

from typing import Any

from vllm.distributed import get_tp_group

from atom_plugin.hosts import report
from atom_plugin.hosts.vllm import HOST
from atom_plugin.hosts.vllm.attention import AtomAttentionBackend
from atom_plugin.hosts.vllm.model import AtomModel
from atom_plugin.hosts.vllm.scheduler import AtomScheduler
from atom_plugin.models.registry import ARCHITECTURES


def verify_and_announce(config: Any, model: Any) -> None:
    scheduler = config.scheduler_config.get_scheduler_cls()
    report.require_ours("scheduler", scheduler, AtomScheduler)
    for layer in config.compilation_config.static_forward_context.values():
        if hasattr(layer, "get_attn_backend"):
            report.require_ours("attention", layer.get_attn_backend(), AtomAttentionBackend)
    decoder = None
    if config.model_config.architecture in ARCHITECTURES:
        report.require_ours("model", type(model), AtomModel)
        decoder = model.decoder
    if (ranks := get_tp_group()).is_first_rank:
        dtype = config.model_config.dtype
        report.announce_model(HOST, scheduler.__name__, decoder, dtype, ranks.world_size)
