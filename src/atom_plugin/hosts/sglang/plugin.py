"""SGLang's entry points. Every SGLang process calls both, whether or not we are asked for."""

import argparse
import traceback

from atom_plugin import activation
from atom_plugin.errors import AtomError


def platform() -> str | None:
    """Called from inside SGLang's imports, so it imports nothing of SGLang's."""
    try:
        if activation.mode() != "full":
            return None
        from atom_plugin.kernels.selection import on_gpu

        if on_gpu():
            return "atom_plugin.hosts.sglang.gpu.platform:AtomGpuPlatform"
    except AtomError as error:
        raise SystemExit(str(error)) from None
    return "atom_plugin.hosts.sglang.cpu.platform:AtomPlatform"


def register() -> None:
    """SGLang would log an Exception from here and serve with its own code, hence SystemExit."""
    try:
        if activation.mode() != "off":
            from atom_plugin.hosts.sglang.install import install

            install()
    except AtomError as error:
        raise SystemExit(str(error)) from None
    except Exception as error:
        traceback.print_exc()
        raise SystemExit(f"atom: the plugin could not be loaded: {error!r}") from None

    from sglang.srt.plugins.hook_registry import HookRegistry

    HookRegistry.register("sglang.srt.server_args.ServerArgs.add_cli_args", _add_flag)


def _add_flag(_result: None, parser: argparse.ArgumentParser) -> None:
    activation.add_flag(parser)
    for action in parser._actions if activation.mode() == "full" else ():
        if action.dest == "kv_cache_dtype":  # so that one spelling serves under both hosts
            action.type = lambda name: "fp8_e4m3" if name == "fp8" else name
