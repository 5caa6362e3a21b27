"""vLLM's entry points. Every vLLM process calls both, whether or not we are asked for.

vLLM only logs a failure to import this, so it imports little until it is called.
"""

import functools
import sys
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
    from atom_plugin.hosts.vllm import scheduling

    try:
        _add_flag()
        if activation.mode() == "full":
            _take_over()
        scheduling.install()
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

    from vllm import ModelRegistry, envs
    from vllm.platforms import current_platform

    from atom_plugin.hosts import quantisation, report
    from atom_plugin.hosts.vllm import refusals
    from atom_plugin.hosts.vllm.model import AtomModel
    from atom_plugin.hosts.vllm.platform import AtomPlatform
    from atom_plugin.kernels.selection import on_gpu
    from atom_plugin.models.registry import ARCHITECTURES

    if envs.VLLM_TARGET_DEVICE == "cpu":
        raise AtomError("VLLM_TARGET_DEVICE=cpu makes vLLM skip platform plugins: unset it")
    platform_class, model_class = _gpu_classes() if on_gpu() else (AtomPlatform, AtomModel)
    report.require_ours("platform", type(current_platform), platform_class)
    for architecture in ARCHITECTURES:
        if stock := ModelRegistry.models.get(architecture):
            ModelRegistry.models[quantisation.hosts_own(architecture)] = stock
        ModelRegistry.register_model(architecture, model_class)
    stock_verify, stock_describe = seams.EARLY_CONFIG.resolve(), seams.QUANTISATION.resolve()

    def describe(model: Any, *args: Any, **kwargs: Any) -> Any:
        model.quantization = quantisation.claim(model.hf_config, model.quantization)
        return stock_describe(model, *args, **kwargs)

    def verify(config: Any) -> None:
        refusals.check_config(config)
        stock_verify(config)

    seams.EARLY_CONFIG.replace(verify)
    seams.QUANTISATION.replace(describe)


def _gpu_classes() -> tuple[type, type]:
    from atom_plugin.hosts.vllm import gpu_model, gpu_platform

    HOST.check(gpu_platform.SEAMS)
    return gpu_platform.AtomGpuPlatform, gpu_model.AtomGpuModel
