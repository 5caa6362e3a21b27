"""Reads config.json's quantization_config, in each format's own words, into one kind of scheme."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from atom_plugin.errors import ConfigError
from atom_plugin.quantised import Element
from atom_plugin.weights.formats.compressed_tensors import compressed_tensors_rules
from atom_plugin.weights.formats.fields import Fields, ForeignFormat, Rules
from atom_plugin.weights.formats.floats import fp8_rules, mxfp4_rules
from atom_plugin.weights.formats.gptq_awq import awq_rules, gptq_rules
from atom_plugin.weights.formats.quark import quark_rules
from atom_plugin.weights.formats.scheme import GROUP_UNIT, Layout, Packing, Scheme
from atom_plugin.weights.integers import INTEGER_FORMATS, IntegerFormat

__all__ = [
    "GROUP_UNIT",
    "MOVE_SIDE_CONFIG",
    "ForeignFormat",
    "Format",
    "Layout",
    "Packing",
    "Scheme",
    "read_format",
]

# The fix for an export that predates quantization_config.
MOVE_SIDE_CONFIG = (
    "copy the object in quantize_config.json or quant_config.json into config.json as"
    ' quantization_config, with a quant_method of "gptq" or "awq"'
)
_READERS: dict[str, Callable[[Fields], Rules]] = {
    "fp8": fp8_rules,
    "mxfp4": mxfp4_rules,
    "compressed-tensors": compressed_tensors_rules,
    "compressed_tensors": compressed_tensors_rules,
    "quark": quark_rules,
    "gptq": gptq_rules,
    "awq": awq_rules,
}


@dataclass(frozen=True)
class Format:
    """The first pattern that matches a module's name gives its scheme. None excludes it."""

    rules: tuple[tuple[re.Pattern, Scheme | None], ...] = ()
    at_load: IntegerFormat | None = None

    def scheme(self, module: str) -> Scheme | None:
        return next((scheme for pattern, scheme in self.rules if pattern.match(module)), None)

    @property
    def unit(self) -> int:
        """Inputs can be cut at its multiples without splitting any group."""
        groups = (size for _, scheme in self.rules if scheme for size in scheme.groups)
        return math.lcm(*groups, GROUP_UNIT if self.has_int4 else 1)

    @property
    def has_int4(self) -> bool:
        return any(scheme and scheme.element is Element.INT4 for _, scheme in self.rules)


def read_format(fields: Fields | None) -> Format:
    if not fields:
        return Format()
    try:
        method = str(fields.get("quant_method", "without a quant_method")).lower()
        if method in INTEGER_FORMATS:
            return Format(at_load=INTEGER_FORMATS[method])
        if method not in _READERS:
            raise ForeignFormat(" ".join([method, fields.get("quant_algo", "")]).strip())
        return Format(tuple((re.compile(p), scheme) for p, scheme in _READERS[method](fields)))
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        raise ConfigError(f"config.json: quantization_config is malformed: {error!r}") from error
