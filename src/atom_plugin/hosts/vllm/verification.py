"""The last step of start-up: is what vLLM has built really ours?"""

from typing import Any

from vllm.distributed import get_tp_group

from atom_plugin.hosts import report
from atom_plugin.hosts.vllm import HOST
from atom_plugin.hosts.vllm.attention import AtomAttentionBackend
from atom_plugin.hosts.vllm.model import AtomModel
from atom_plugin.hosts.vllm.scheduler import AtomScheduler
from atom_plugin.kernels import selection
from atom_plugin.models.registry import ARCHITECTURES


def verify_and_announce(config: Any, model: Any) -> None:
    scheduler = config.scheduler_config.get_scheduler_cls()
    report.require_ours("scheduler", scheduler, AtomScheduler)
    for layer in config.compilation_config.static_forward_context.values():
        if hasattr(layer, "get_attn_backend"):
            report.require_ours("attention", layer.get_attn_backend(), AtomAttentionBackend)
    architecture = config.model_config.architecture
    if architecture in ARCHITECTURES:
        report.require_ours("model", type(model), AtomModel)
        family = type(model.decoder).__name__
    else:
        report.warn_of_fallback(architecture)
        family = "host"
    backend = selection.backend()
    if get_tp_group().is_first_rank:
        report.announce(HOST, backend.name, backend.isa, family, scheduler.__name__)
