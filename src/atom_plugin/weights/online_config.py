"""Reads online_quant_config, ROCm/ATOM's way to say what is quantised at load, and to what."""

import difflib
import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from atom_plugin.errors import AtomError
from atom_plugin.quantised import Element, InputQuant
from atom_plugin.weights.checkpoint import text_name
from atom_plugin.weights.formats import Scheme

ONLINE_CONFIG = "online_quant_config"
DEFAULT, LAYERS, EXCLUDED = KEYS = "global_quant_config", "layer_quant_config", "exclude_layer"

_BLOCKS = Scheme(Element.FP8, (128,), 128, InputQuant(Element.FP8, 128))
SCHEMES = {
    "ptpc_fp8": Scheme(Element.FP8, (1,), None, InputQuant(Element.FP8)),
    "per_block_fp8": _BLOCKS,
    "per_block128_fp8": _BLOCKS,
    "mxfp8": Scheme(Element.FP8, (1,), 32, InputQuant(Element.FP8, 32, power_of_two=True)),
    "mxfp4": Scheme(Element.FP4, (1,), 32, InputQuant(Element.FP4, 32)),
}


class OnlineConfigError(AtomError):
    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{ONLINE_CONFIG}: {cause}", fix)


@dataclass(frozen=True)
class Rule:
    key: str  # which of KEYS it is under
    pattern: str  # as it was typed
    regex: re.Pattern
    target: str | None  # one of SCHEMES. None excludes what it matches.

    def matches(self, names: Iterable[str]) -> bool:
        return any(map(self.regex.search, names))


@dataclass(frozen=True)
class OnlineConfig:
    """The first rule that matches a module decides. Exclusions come first."""

    rules: tuple[Rule, ...] = ()
    default: str | None = None

    @property
    def targets(self) -> set[str]:
        return {each for each in (self.default, *(rule.target for rule in self.rules)) if each}


def read_online_config(fields: Any) -> OnlineConfig:
    if fields is None:
        return OnlineConfig()
    if not isinstance(fields, Mapping):
        example = f'write it as {{"{DEFAULT}": "ptpc_fp8"}}, with no quotes around it'
        raise OnlineConfigError(f"{fields!r} is not a JSON object", example)
    for key in fields:
        if key not in KEYS:
            raise OnlineConfigError(f"there is no key {key!r}", _use_one_of(KEYS, key))
    given = {key: value for key, value in fields.items() if value not in (None, "")}
    excluded, layers = given.get(EXCLUDED, []), given.get(LAYERS, {})
    if isinstance(excluded, str):
        excluded = [excluded]
    if not isinstance(excluded, list | tuple):
        raise OnlineConfigError(f"{EXCLUDED} is {excluded!r}", 'give a list, such as ["lm_head"]')
    if not isinstance(layers, Mapping):
        example = 'give an object, such as {"*expert*": "mxfp4"}'
        raise OnlineConfigError(f"{LAYERS} is {layers!r}", example)
    rules = [_rule(EXCLUDED, pattern, None) for pattern in excluded]
    for pattern, name in layers.items():
        rules.append(_rule(LAYERS, pattern, _target(f"{LAYERS}[{pattern!r}]", name)))
    default = _target(DEFAULT, given[DEFAULT]) if DEFAULT in given else None
    return OnlineConfig(tuple(rules), default)


def _target(where: str, name: Any) -> str:
    target = str(name).strip().lower()
    if target not in SCHEMES:
        raise OnlineConfigError(f"{where} is {name!r}", _use_one_of(SCHEMES, target))
    return target


def _rule(key: str, pattern: Any, target: str | None) -> Rule:
    """A name or a glob also covers the modules under it. A regex may match anywhere."""
    if not isinstance(pattern, str) or not pattern.removeprefix("re:").strip():
        raise OnlineConfigError(f"{key} holds {pattern!r}", "give a module's name or a pattern")
    text = pattern.strip()
    if text.startswith("re:"):
        regex = text.removeprefix("re:")
    elif re.search(r"[,;\s]", text):
        raise OnlineConfigError(f"{key} holds {pattern!r}", "give each pattern its own string")
    else:
        globs = text_name(text), f"{text_name(text)}.*"
        regex = "|".join(f"^{fnmatch.translate(glob)}" for glob in globs)
    try:
        return Rule(key, pattern, re.compile(regex), target)
    except re.error as error:
        raise OnlineConfigError(f"{key} holds {pattern!r}", f"mend the regex: {error}") from error


def _use_one_of(known: Iterable[str], typed: str) -> str:
    closest = difflib.get_close_matches(str(typed).lower(), known, n=1)
    return f"use one of {', '.join(known)}" + (f" (closest: {closest[0]})" if closest else "")
