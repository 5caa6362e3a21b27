"""Sets up our scheduler, the watch over it and the request checks, in every mode.

Every vLLM process calls `install`, so this imports nothing of vLLM until it has been asked for.
"""

import functools
import os
from typing import Any

from atom_plugin import activation
from atom_plugin.hosts import report
from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.vllm import HOST
from atom_plugin.log import logger
from atom_plugin.settings import Settings

SCHEDULER = "atom_plugin.hosts.vllm.scheduler.AtomScheduler"

_CHOICE = Seam(
    "vllm.config.scheduler:SchedulerConfig.get_scheduler_cls",
    "scheduler-only mode has no platform of ours to name the scheduler",
)
_CONFIG = Seam(
    "vllm.engine.arg_utils:EngineArgs.create_engine_config",
    "a rival scheduler is refused before any weights are loaded",
)
_WATCHDOG = Seam(
    "vllm.entrypoints.launchers.launcher:watchdog_loop",
    "the watch over the engine starts where the HTTP server meets the engine's client",
    ("server", "engine"),
)
_STOCK = "vllm.v1.core.sched.async_scheduler:AsyncScheduler"
_BLOCKS = "vllm.v1.core.kv_cache_manager:KVCacheManager"
SEAMS = (
    _CHOICE,
    _CONFIG,
    _WATCHDOG,
    Seam(f"{_STOCK}._update_after_schedule", "the ledger reserves there", ("scheduler_output",)),
    Seam(
        f"{_STOCK}.update_from_output",
        "the ledger rules on output there",
        ("scheduler_output", "model_runner_output"),
    ),
    Seam(f"{_STOCK}._preempt_request", "placeholders are zeroed there", ("request",)),
    Seam(f"{_STOCK}._handle_stopped_request", "a streamed turn ends there", ("request",)),
    Seam(f"{_STOCK}._free_request", "the ledger forgets a request there", ("request",)),
    Seam(f"{_STOCK}._is_blocked_waiting_status", "waiting on others is no stall", ("status",)),
    Seam(f"{_STOCK}.pause_state", "a pause is no stall"),
    Seam(f"{_BLOCKS}.evict_blocks", "unwritten KV must leave the prefix cache", ("block_ids",)),
    Seam(
        "vllm.v1.core.block_pool:BlockPool.get_cached_block",
        "KV that gave NaN must leave the prefix cache, even once it is freed",
        ("block_hash", "kv_cache_group_ids"),
    ),
    Seam(f"{_BLOCKS}.allocate_slots", "most steps can skip it", ("request", "num_new_tokens")),
    Seam(f"{_BLOCKS}.cache_blocks", "most steps can skip it", ("request", "num_computed_tokens")),
    Seam("vllm.outputs:RequestError", "a request fails alone with it", ("code", "message")),
    Seam("vllm.v1.engine.core:EngineCore", "it is given a method that reports its status"),
    Seam(
        "vllm.v1.engine.core_client:AsyncMPClient._call_utility_async",
        "the API server asks each engine for its status through it",
        ("method", "args", "engine"),
    ),
)


@functools.cache
def install() -> None:
    if not _asked_for():
        return
    Settings.from_env()  # A bad timeout stops start-up here, not the watch once it is serving.
    HOST.check(SEAMS)

    from atom_plugin.hosts.vllm import liveness, request_checks

    request_checks.install()
    _WATCHDOG.replace(liveness.watching(_WATCHDOG.resolve()))
    if activation.mode() != "full":
        # vLLM's own samplers report NaN logits only when told to.
        os.environ.setdefault("VLLM_COMPUTE_NANS_IN_LOGITS", "1")
    if activation.mode() == "scheduler":
        _choose_our_scheduler()


@functools.cache
def announce(scheduler: str) -> None:
    """The engine has built our scheduler. Under the whole plugin, the worker logs the line."""
    if activation.mode() == "full":
        return
    report.announce(HOST, scheduler=scheduler)
    if not (install.cache_info().currsize and _asked_for()):
        HOST.check(SEAMS)
        logger.warning(
            "atom: a server gets no request checks, stall detection or counters unless"
            " ATOM_PLUGIN=scheduler is set and VLLM_PLUGINS, if set, names atom"
        )


def _asked_for() -> bool:
    named = activation.argument("--scheduler-cls", shortest="--scheduler-c")
    return activation.mode() != "off" or named == SCHEDULER


def _choose_our_scheduler() -> None:
    from atom_plugin.hosts.vllm.scheduler import AtomScheduler

    stock_choice, stock_config = _CHOICE.resolve(), _CONFIG.resolve()

    def get_scheduler_cls(config: Any) -> type:
        chosen = stock_choice(config) if config.scheduler_cls else AtomScheduler
        report.require_ours("scheduler", chosen, AtomScheduler)
        return chosen

    @functools.wraps(stock_config)
    def create_engine_config(*args: Any, **kwargs: Any) -> Any:
        config = stock_config(*args, **kwargs)
        get_scheduler_cls(config.scheduler_config)
        return config

    _CHOICE.replace(get_scheduler_cls)
    _CONFIG.replace(create_engine_config)
