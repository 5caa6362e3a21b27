"""Puts the plugin into vLLM: all of it, or the scheduler with its watch and request checks.

Every vLLM process imports this, so it imports nothing of vLLM's until it has been asked for.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import Any

from atom_plugin import activation
from atom_plugin.errors import AtomError
from atom_plugin.hosts import report, stopping
from atom_plugin.hosts.vllm import HOST, SCHEDULER, seams
from atom_plugin.settings import Settings


def install() -> None:
    named = activation.argument("--scheduler-cls", shortest="--scheduler-c")
    if activation.mode() == "off" and named != SCHEDULER:
        return
    Settings.from_env()  # A bad timeout stops start-up here, not the watch once it is serving.
    stopping.install()
    if activation.mode() == "full":
        _install_models()
    _install_scheduler()


def _install_models() -> None:
    HOST.check(seams.FRONT_END)  # before the imports that a moved seam would break

    from vllm import envs
    from vllm.platforms import current_platform

    from atom_plugin.hosts.vllm.cpu.platform import AtomPlatform
    from atom_plugin.hosts.vllm.model import classes
    from atom_plugin.hosts.vllm.model.wrapper import AtomModel
    from atom_plugin.hosts.vllm.requests import lora
    from atom_plugin.hosts.vllm.startup.model_config import ModelClaim
    from atom_plugin.kernels.selection import on_gpu

    if envs.VLLM_TARGET_DEVICE == "cpu":
        raise AtomError("VLLM_TARGET_DEVICE=cpu makes vLLM skip platform plugins: unset it")
    platform_class, model_class = _gpu_classes() if on_gpu() else (AtomPlatform, AtomModel)
    report.require_ours("platform", type(current_platform), platform_class)
    ModelClaim(lambda: classes.register(model_class), classes.register_with_tower).install()
    lora.install()


def _gpu_classes() -> tuple[type, type]:
    from atom_plugin.hosts.vllm.gpu import platform, wrapper

    HOST.check(platform.SEAMS)
    return platform.AtomGpuPlatform, wrapper.AtomGpuModel


def _install_scheduler() -> None:
    HOST.check(seams.SCHEDULING)

    from atom_plugin.hosts.vllm.requests import checks
    from atom_plugin.hosts.vllm.scheduler import liveness, nan_counts
    from atom_plugin.hosts.vllm.startup import logs

    checks.install()
    nan_counts.install()
    logs.hide_untrue_lines()
    seams.WATCHDOG.wrap(liveness.watch_beside)
    seams.EXECUTOR.wrap(_start_executor)
    if seams.SERVE_MODULE in sys.modules:
        HOST.check([seams.HEADLESS])
        seams.HEADLESS.wrap(_run_headless)
    if activation.mode() != "full":
        # vLLM's own samplers report NaN logits only when told to.
        os.environ.setdefault("VLLM_COMPUTE_NANS_IN_LOGITS", "1")
    if activation.mode() == "scheduler":
        seams.SCHEDULER_CHOICE.wrap(_choose_our_scheduler)
        seams.ENGINE_CONFIG.wrap(_refuse_a_rival_scheduler)


def _start_executor(start: Callable[..., None], executor: Any, vllm_config: Any) -> None:
    from atom_plugin.scheduling.liveness import exit_with_parent

    # An offline program may run the engine in a process of its own, which is not ours to end.
    if multiprocessing.current_process().name.startswith("EngineCore"):
        exit_with_parent()
    with stopping.exit_on_refusal():
        start(executor, vllm_config)
    parallel = vllm_config.parallel_config
    if (count := parallel.nnodes_within_dp) > 1:
        from atom_plugin.hosts.nodes import NodeWatch

        first = parallel.node_rank - parallel.node_rank_within_dp
        address, nodes = (parallel.master_addr, parallel.master_port), range(first, first + count)
        NodeWatch(*address, parallel.node_rank, nodes, exits=True).start()


def _run_headless(run: Callable[[Any], None], args: Any) -> None:
    run(args)  # Told to stop, it raises SystemExit.
    if activation.mode() != "off":
        raise AtomError("this node has stopped because one of its processes has ended")


def _choose_our_scheduler(stock_choice: Callable[[Any], type], config: Any) -> type:
    from atom_plugin.hosts.vllm.scheduler import AtomScheduler

    chosen = stock_choice(config) if config.scheduler_cls else AtomScheduler
    report.require_ours("scheduler", chosen, AtomScheduler)
    return chosen


def _refuse_a_rival_scheduler(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    config = create(*args, **kwargs)
    config.scheduler_config.get_scheduler_cls()
    return config
