"""Puts the shell into SGLang, and verifies that it is in use before anything is served."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.choices import add_attention_backend_choices
from sglang.srt.runtime_context import get_parallel, get_server_args

from atom_plugin.hosts import kv_memory, loading
from atom_plugin.hosts.sglang import (
    HOST,
    kv_pools,
    model,
    model_config,
    platform,
    refusals,
    requests,
    resolution,
    sampler,
    seams,
)
from atom_plugin.hosts.sglang.attention import AtomAttentionBackend
from atom_plugin.kernels.selection import on_gpu


def install() -> None:
    add_attention_backend_choices([platform.NAME])
    if on_gpu():
        from atom_plugin.hosts.sglang import gpu_platform

        gpu_platform.install()
    else:
        platform.install()
    for part in (refusals, requests, model_config, resolution, kv_pools, sampler):
        part.install()
    model.register()
    seams.READY.wrap(_verify)
    seams.wrap_unless_handed_over(seams.LAUNCH, _lower_context_in_front_end)


def _verify(tell_ready: Callable[[Any], Any], scheduler: Any) -> Any:
    from atom_plugin.hosts.sglang.scheduler import AtomScheduler

    runner = scheduler.tp_worker.model_runner
    if get_parallel().tp_rank == 0:
        _warn_if_context_is_lowered(runner)
    parts: dict[str, tuple[type, type]] = {
        "scheduler": (type(scheduler), AtomScheduler),
        "attention": (type(runner.attn_backend), AtomAttentionBackend),
        "sampler": (type(runner.sampler), sampler.AtomSampler),
    }
    tp_group = seams.RANKS.resolve()()
    loading.verify_and_announce(HOST, runner.model, runner.model_config, tp_group, parts)
    return tell_ready(scheduler)


def _warn_if_context_is_lowered(runner: Any) -> None:
    """SGLang lowers it to what the cache holds. Where the operator sized that, SGLang warns."""
    asked, wanted = get_server_args(), runner.model_config.context_len
    sized_by_us = asked.mem_fraction_static is None and asked.max_total_tokens is None
    if sized_by_us and not on_gpu() and runner.max_total_num_tokens < wanted:
        fits = runner.max_total_num_tokens
        kv_memory.warn_of_shorter_context(wanted, fits, platform.AtomPlatform.kv_budget)


def _lower_context_in_front_end(launch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Otherwise /v1/models promises more than fits, and SGLang 0.5 cuts such answers short."""
    launched = launch(*args, **kwargs)
    front_end, _templates, _ports, schedulers, *_ = launched
    fits = schedulers.scheduler_infos[0]["max_total_num_tokens"]
    front_end.model_config.context_len = min(front_end.model_config.context_len, fits)
    if seams.BEFORE_1_0:
        front_end.context_len = front_end.model_config.context_len
    return launched
