"""The ATOM_* environment variables, as one typed object."""

import difflib
import math
import os
from dataclasses import dataclass

from atom_plugin.errors import AtomError

BACKENDS = ("cpu", "aiter", "triton", "reference")
ISAS = ("avx512_bf16", "avx512", "avx2", "portable")
_VARIABLES = ("ATOM_PLUGIN", "ATOM_BACKEND", "ATOM_ISA", "ATOM_STALL_TIMEOUT", "ATOM_DRAFTS")


@dataclass(frozen=True)
class Settings:
    backend: str | None = None  # None picks the best for this machine, as for `isa`
    isa: str | None = None
    stall_timeout: float = 600.0
    adapts_drafts: bool = True

    @classmethod
    def from_env(cls) -> "Settings":
        _reject_misspelt_names()
        return cls(
            backend=choice("ATOM_BACKEND", BACKENDS),
            isa=choice("ATOM_ISA", ISAS),
            stall_timeout=_seconds("ATOM_STALL_TIMEOUT", cls.stall_timeout),
            adapts_drafts=choice("ATOM_DRAFTS", ("adaptive", "fixed")) != "fixed",
        )


def choice(name: str, allowed: tuple[str, ...]) -> str | None:
    """The variable's value, or None when it is unset or empty."""
    value = os.environ.get(name, "").strip().lower()
    if value and value not in allowed:
        raise AtomError(f"{name}={os.environ[name]!r} is not one of: {', '.join(allowed)}")
    return value or None


def _seconds(name: str, default: float) -> float:
    text = os.environ.get(name, "").strip()
    try:
        seconds = float(text) if text else default
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise AtomError(f"{name}={text!r} is not a positive number of seconds")
    return seconds


def foreign_variables() -> list[str]:
    """Those that have our prefix and are not ours, such as ROCm/ATOM's."""
    return [name for name in os.environ if name.startswith("ATOM_") and name not in _VARIABLES]


def _reject_misspelt_names() -> None:
    # Other programs use the prefix too, so only a near miss is taken for a mistake.
    for name in foreign_variables():
        for meant in difflib.get_close_matches(name, _VARIABLES, n=1, cutoff=0.82):
            if abs(len(name) - len(meant)) < 3:  # unlike ROCm/ATOM's ATOM_V4_BACKEND
                raise AtomError(f"{name} is not a setting. Did you mean {meant}?")
