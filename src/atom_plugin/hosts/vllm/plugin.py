"""vLLM's entry points. Every vLLM process calls both, whether or not we are asked for.

vLLM only logs a failure to import this, so it imports little until it is called.
"""

import functools
import multiprocessing
import sys
from collections.abc import Callable
from typing import Any

from atom_plugin import activation
from atom_plugin.errors import AtomError
from atom_plugin.hosts.vllm import HOST, seams


def platform() -> str | None:
    """Called from inside vLLM's imports, so it imports nothing of vLLM's.

    vLLM would log an Exception from here and go on without us, hence SystemExit.
    """
    try:
        if activation.mode() != "full":
            return None
        from atom_plugin.kernels.selection import on_gpu

        if on_gpu():  # which also reads the settings
            return "atom_plugin.hosts.vllm.gpu_platform.AtomGpuPlatform"
    except AtomError as error:
        raise SystemExit(str(error)) from None
    # Kernels for NVIDIA cards, on which vLLM would spend 45 MiB a process if it found them.
    sys.modules.setdefault("b12x", None)  # type: ignore[arg-type]
    return "atom_plugin.hosts.vllm.platform.AtomPlatform"


@functools.cache
def register() -> None:
    from atom_plugin.hosts import stopping
    from atom_plugin.hosts.vllm import logs, scheduling

    try:
        _add_flag()
        if activation.mode() == "full":
            _take_over()
        scheduling.install()
        if scheduling._asked_for():
            HOST.check([seams.EXECUTOR])
            seams.EXECUTOR.wrap(_start_executor)
            stopping.install()
            logs.hide_untrue_lines()
    except AtomError as error:
        raise SystemExit(str(error)) from None


def _add_flag() -> None:
    if seams.ARGUMENTS.fault():
        return  # Unasked, we must not break a host that we do not know. Asked, we refuse it below.
    stock = seams.ARGUMENTS.resolve()

    def add_cli_args(parser: Any, *args: Any, **kwargs: Any) -> Any:
        activation.add_flag(parser)
        return stock(parser, *args, **kwargs)

    seams.ARGUMENTS.replace(staticmethod(add_cli_args))


def _take_over() -> None:
    HOST.check(seams.FRONT_END)  # before the imports that a moved seam would break

    from vllm import envs
    from vllm.platforms import current_platform

    from atom_plugin.hosts import report
    from atom_plugin.hosts.vllm import refusals
    from atom_plugin.hosts.vllm.model import AtomModel
    from atom_plugin.hosts.vllm.model_config import ModelClaim
    from atom_plugin.hosts.vllm.platform import AtomPlatform
    from atom_plugin.kernels.selection import on_gpu

    if envs.VLLM_TARGET_DEVICE == "cpu":
        raise AtomError("VLLM_TARGET_DEVICE=cpu makes vLLM skip platform plugins: unset it")
    platform_class, model_class = _gpu_classes() if on_gpu() else (AtomPlatform, AtomModel)
    report.require_ours("platform", type(current_platform), platform_class)
    ModelClaim(model_class).install()

    def verify(stock_verify: Callable[[Any], None], config: Any) -> None:
        if activation.mode() == "full":
            refusals.check_config(config)
        stock_verify(config)

    seams.EARLY_CONFIG.wrap(verify)


def _start_executor(start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    from atom_plugin.hosts import stopping
    from atom_plugin.scheduling import liveness

    # An offline program may run the engine in a process of its own, which is not ours to end.
    if multiprocessing.current_process().name.startswith("EngineCore"):
        liveness.exit_with_parent()
    with stopping.exit_on_refusal():
        start(*args, **kwargs)


def _gpu_classes() -> tuple[type, type]:
    from atom_plugin.hosts.vllm import gpu_model, gpu_platform

    HOST.check(gpu_platform.SEAMS)
    return gpu_platform.AtomGpuPlatform, gpu_model.AtomGpuModel
