"""Gives each flag of a host one of three outcomes: it works, it has no effect, or it is refused."""

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum

from atom_plugin import settings
from atom_plugin.errors import AtomError
from atom_plugin.log import logger

# Other readers of the same files.
SAFETENSORS_LOADERS = ("fastsafetensors", "instanttensor", "runai_streamer")


class NoEffect(Enum):
    """Why a flag cannot change a result."""

    ATTENTION = "attention runs on our kernels"
    SAMPLING = "sampling runs on our kernels"
    KERNELS = "the model runs on our kernels"
    LOADER = "the safetensors files are read directly"
    COMPILER = "nothing is compiled, and a GPU captures only whole decode steps"
    DRAFTS = "drafts are made our own way, and cannot change a reply"
    EXPERTS = "each rank holds one fixed run of a layer's experts, if there are any"
    STATE = "recurrent state is kept in fp32, and advanced by our kernels"
    ADAPTERS = "adapters run on our kernels, in the model's dtype, on every projection"
    EXTRAS = "the plugin takes only online_quant_config from it"


@dataclass(frozen=True)
class FlagTable:
    """A host's flags by their field names, as shell patterns with spaces between them."""

    # These keep their meaning, or are refused by the host's refusals.py, or tune what is refused.
    hosts_own: str
    no_effect: Mapping[NoEffect, str]
    no_effect_on_our_models: Mapping[NoEffect, str]  # a fallback model still obeys them

    def why_no_effect(self, name: str, ours: bool) -> NoEffect | None:
        groups = [*self.no_effect.items(), *(self.no_effect_on_our_models.items() if ours else ())]
        return next((why for why, patterns in groups if _matches(name, patterns)), None)

    def knows(self, name: str) -> bool:
        return _matches(name, self.hosts_own) or self.why_no_effect(name, ours=True) is not None

    def refuse_unknown(self, given: Iterable[str]) -> None:
        if unknown := [spelt(name) for name in given if not self.knows(name)]:
            raise AtomError(
                f"we do not know what {' and '.join(unknown)} would do to a model of ours",
                "drop it, or set ATOM_PLUGIN=scheduler to use the host's own model",
            )

    def review(self, given: Iterable[str], ours: bool) -> list[str]:
        """Refuses a flag that is new to us, and logs and returns those that have no effect."""
        given = list(given)
        self.refuse_unknown(given)
        idle = {name: why for name in given if (why := self.why_no_effect(name, ours))}
        for name, why in idle.items():
            log_no_effect(spelt(name), why)
        if variables := ", ".join(settings.foreign_variables()):
            logger.info("atom: these variables are not ours, so have no effect: %s", variables)
        return list(idle)


def spelt(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def log_no_effect(flag: str, why: NoEffect) -> None:
    for_the_doctor = {"flag": flag.split()[0], "no_effect": why}
    logger.info("atom: %s has no effect: %s", flag, why.value, extra=for_the_doctor)


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())
