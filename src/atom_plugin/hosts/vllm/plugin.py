"""vLLM's entry points. Every vLLM process calls both, whether or not we are asked for.

vLLM only logs a failure to import this, so it imports little until it is called.
"""

import functools
import sys
from typing import Any

from atom_plugin import activation
from atom_plugin.errors import AtomError
from atom_plugin.hosts.vllm import seams


def platform() -> str | None:
    """Called from inside vLLM's imports, so it imports nothing of vLLM's.

    vLLM would log an Exception from here and go on without us, hence SystemExit.
    """
    try:
        if activation.mode() != "full":
            return None
        from atom_plugin.kernels.selection import on_gpu

        if on_gpu():  # which also reads the settings
            return "atom_plugin.hosts.vllm.gpu.platform.AtomGpuPlatform"
    except AtomError as error:
        raise SystemExit(str(error)) from None
    # Kernels for NVIDIA cards, on which vLLM would spend 45 MiB a process if it found them.
    sys.modules.setdefault("b12x", None)  # type: ignore[arg-type]
    return "atom_plugin.hosts.vllm.cpu.platform.AtomPlatform"


@functools.cache
def register() -> None:
    from atom_plugin.hosts.vllm.install import install

    try:
        _add_flag()
        install()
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
