"""Finds what a command line asks to have quantised at load to FP8 or MXFP4."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from atom_plugin.errors import AtomError
from atom_plugin.weights.integers import INTEGER_FORMATS
from atom_plugin.weights.online_config import (
    DEFAULT,
    KEYS,
    LAYERS,
    ONLINE_CONFIG,
    SCHEMES,
    OnlineConfigError,
    read_online_config,
)

# Each of these values of --quantization is the global_quant_config, unless one is given.
SHORTHANDS = {"atom_fp8": "ptpc_fp8", "atom_mxfp4": "mxfp4"}


@dataclass(frozen=True)
class Extras:
    """The JSON of a host's flag for settings that are not its own."""

    online_config: Any = None
    has_others: bool = False


def read_extras(value: Any, flag: str) -> Extras:
    """Refuses what was meant as an online_quant_config, since it would be taken for others."""
    if isinstance(value, str) and value:
        try:
            value = json.loads(value)
        except json.JSONDecodeError as error:
            if "quant" in value.lower():
                near = value[max(error.pos - 20, 0) : error.pos + 20]
                raise AtomError(
                    f"{flag} is not JSON near {near!r}: {error}",
                    "use double quotes, and no comments or trailing commas",
                ) from error
    if not isinstance(value, Mapping):
        if "quant" in str(value).lower():
            raise AtomError(f"{flag} is not a JSON object", "check its quotes and brackets")
        return Extras(has_others=bool(value))
    others = [key for key in value if key != ONLINE_CONFIG]
    for key in others:
        spelling = key.strip().lower()
        if spelling in KEYS:
            raise AtomError(f"{flag} has {key} at its top", f'put it inside "{ONLINE_CONFIG}"')
        if difflib.get_close_matches(spelling, [ONLINE_CONFIG], cutoff=0.75):
            raise AtomError(f"{flag} has the key {key!r}", f"spell it {ONLINE_CONFIG}")
    return Extras(value.get(ONLINE_CONFIG), bool(others))


def requested(asked: str | None, online_config: Any) -> dict[str, Any] | None:
    """The one online_quant_config that this and --quantization come to, if they ask for any."""
    config, shorthand = read_online_config(online_config), SHORTHANDS.get(asked or "")
    fields = dict(online_config or {})
    if shorthand and not config.default:
        return fields | {DEFAULT: shorthand}
    if not fields:
        return None
    if asked in INTEGER_FORMATS:
        raise OnlineConfigError(f"it cannot be combined with {asked}", "drop one of them")
    if (
        shorthand
        and config.default
        and SCHEMES[shorthand].element != SCHEMES[config.default].element
    ):
        raise OnlineConfigError(
            f"{DEFAULT} is {config.default}, but --quantization is {asked}", "drop one of them"
        )
    if not config.targets:
        fix = f"add {DEFAULT} or {LAYERS}, or --quantization {' or '.join(SHORTHANDS)}"
        raise OnlineConfigError("it names no format", fix)
    return fields
