"""The `fp8` of DeepSeek and others, and the `mxfp4` of GPT-OSS."""

from atom_plugin.quantised import Element, InputQuant
from atom_plugin.weights.formats.fields import (
    Fields,
    Rules,
    block_of,
    excluded_with_children,
    require,
)
from atom_plugin.weights.formats.scheme import Scheme


def fp8_rules(fields: Fields) -> Rules:
    require("fp8", fields, fmt=("e4m3", "float8_e4m3fn"), activation_scheme=("dynamic", "static"))
    require("fp8", fields, scale_fmt=("float", "ue8m0"), store_dtype="fp8")
    rows, group = block_of("fp8", fields.get("weight_block_size"))
    static = fields.get("activation_scheme") == "static"
    input_quant = InputQuant(
        Element.FP8, None if static else group, fields.get("scale_fmt") == "ue8m0"
    )
    for names in ("ignored_layers", "modules_to_not_convert"):
        yield from excluded_with_children(fields.get(names))
    yield "", Scheme(Element.FP8, (rows,) if rows else (None, 1), group, input_quant, static)


def mxfp4_rules(fields: Fields) -> Rules:
    yield from excluded_with_children(fields.get("modules_to_not_convert"))
    yield "", Scheme(Element.FP4, (1,), 32)
