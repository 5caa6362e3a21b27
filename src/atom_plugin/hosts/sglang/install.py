"""Puts the plugin into SGLang: all of it, or the scheduler with its watch and request checks.

Each part is imported only once its seams have been checked, since a moved one could break that.
"""

import os

from atom_plugin import activation
from atom_plugin.hosts import stopping
from atom_plugin.hosts.sglang import HOST, NAME, seams
from atom_plugin.settings import Settings


def install() -> None:
    Settings.from_env()
    stopping.install()
    if activation.mode() == "full":
        _install_models()

    from atom_plugin.hosts.sglang.requests import checks, routes
    from atom_plugin.hosts.sglang.scheduler import hooks

    for part in (hooks, checks, routes):
        part.install()


def _install_models() -> None:
    # Once any package is named here, SGLang imports its own models only if it needs one.
    os.environ.setdefault("SGLANG_EXTERNAL_MODEL_PACKAGE", "atom_plugin.hosts")
    HOST.check(seams.SHELL)

    from sglang.srt.arg_groups.choices import add_attention_backend_choices

    from atom_plugin.hosts.sglang.model import (
        images,
        kv_pools,
        lora,
        recurrent,
        sampler,
        verification,
        wrapper,
    )
    from atom_plugin.hosts.sglang.requests import limits, media
    from atom_plugin.hosts.sglang.speculation import hooks
    from atom_plugin.hosts.sglang.startup import model_config, refusals, resolution, speculation
    from atom_plugin.kernels.selection import on_gpu

    if on_gpu():
        from atom_plugin.hosts.sglang.gpu import platform
    else:
        from atom_plugin.hosts.sglang.cpu import platform  # type: ignore[no-redef]

    add_attention_backend_choices([NAME])
    for part in (platform, refusals, limits, model_config, kv_pools, sampler, verification):
        part.install()
    for part in (media, lora, recurrent, wrapper, speculation, hooks):
        part.install()
    resolution.install(wrapper.AtomModel, images.AtomImageModel)
