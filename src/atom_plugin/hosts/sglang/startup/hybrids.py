"""SGLang's flags for a model with recurrent state."""

from typing import Any

from atom_plugin.errors import AtomError
from atom_plugin.hosts.features import Feature, refuse
from atom_plugin.hosts.flags import spelt
from atom_plugin.hosts.sglang import NAME, seams
from atom_plugin.log import logger

_OTHER_LAYOUTS = (
    "enable_int8_mamba_checkpoint",
    "enable_linear_replayssm",
    "enable_linear_replayssm_spec",
)
_NO_RADIX = "--disable-radix-cache"


def check(server_args: Any) -> None:
    asked = [spelt(name) for name in _OTHER_LAYOUTS if getattr(server_args, name, None)]
    if server_args.mamba_radix_cache_strategy not in ("auto", "no_buffer"):
        asked.append("--mamba-radix-cache-strategy")
    refuse({Feature.STATE_LAYOUT: " and ".join(asked)})
    if (server_args.page_size or 1) > 1 and not server_args.disable_radix_cache:
        raise AtomError(
            "SGLang caches a prefix's recurrent state only with pages of one token",
            f"drop --page-size, or add {_NO_RADIX}",
        )


def set_defaults(server_args: Any) -> None:
    """SGLang's other ways to cache a state need its kernels to save one in mid-step."""
    caches = not seams.RESOLVED.resolve()(server_args).disable_radix_cache
    declare = seams.DECLARE.resolve()
    declare(
        server_args, NAME, uses_mamba_radix_cache=caches, mamba_radix_cache_strategy="no_buffer"
    )
    if caches:
        declare(server_args, NAME, disable_overlap_schedule=True, page_size=1)
        logger.info("atom: to cache recurrent state, overlap is off. %s keeps it on", _NO_RADIX)
