"""AMD Quark's format."""

from collections.abc import Mapping
from typing import Any

from atom_plugin.quantised import Element, InputQuant
from atom_plugin.weights.formats.fields import (
    Fields,
    ForeignFormat,
    Rules,
    excluded,
    glob_or_regex,
    require,
    tile_of,
)
from atom_plugin.weights.formats.scheme import Layout, Packing, Scheme


def quark_rules(fields: Fields) -> Rules:
    export = fields.get("export") or {}
    require("quark", export, weight_format="real_quantized")
    algorithms = fields.get("algo_config") or []
    for algorithm in [algorithms] if isinstance(algorithms, Mapping) else algorithms:  # before 0.10
        _require_folded_in(algorithm)
    yield from excluded(fields.get("exclude"), glob_or_regex)
    for pattern, layer in (fields.get("layer_quant_config") or {}).items():
        yield glob_or_regex(pattern), _scheme(layer, export)
    default = (fields.get("layer_type_quant_config") or {}).get("Linear")
    default = default or fields["global_quant_config"]
    require("quark", default, output_tensors=None)  # on one layer, it is the KV cache's
    yield "", _scheme(default, export)


def _require_folded_in(algorithm: Fields) -> None:
    """One of Quark's algorithms must have changed only the weights, and left no step to run."""
    name = algorithm["name"]
    if name == "quarot":  # the older name of rotations
        online = algorithm.get("online_had", True)  # which r3 and r4 replaced
        if not (algorithm.get("r3", online) or algorithm.get("r4", online)):
            return
    if name in ("quarot", "rotation"):
        raise ForeignFormat("quark with rotations")
    if name not in ("smooth", "autosmoothquant", "awq", "gptq", "gptaq", "qronos", "autoround"):
        raise ForeignFormat(f"quark with the algorithm {name}")


def _spec(spec: Any) -> Fields | None:
    """How one tensor is quantised, in today's words. It may be a list of stages."""
    if isinstance(spec, list):
        if len(spec) > 1:
            raise ForeignFormat("quark with several stages, such as NVFP4")
        spec = spec[0] if spec else None
    if not spec:
        return None
    renamed = {"dynamic": "is_dynamic", "axis": "ch_axis"}
    return {renamed.get(key, key): value for key, value in spec.items()}


def _scheme(layer: Fields, export: Fields) -> Scheme | None:
    def element(spec: Fields) -> Element:
        require("quark", spec, dtype=("fp4", "fp8_e4m3"), symmetric=True)
        if spec["dtype"] == "fp8_e4m3":
            require("quark FP8", spec, scale_format="float32")
            return Element.FP8
        require("quark FP4", spec, qscheme="per_group", group_size=32, scale_format="e8m0")
        return Element.FP4

    weights, inputs = _spec(layer.get("weight")), _spec(layer.get("input_tensors"))
    require("quark", layer, bias=None)
    if not weights:
        return None
    if weights.get("dtype") in ("int4", "uint4"):
        if inputs:
            raise ForeignFormat("quark INT4 with quantised inputs")
        return _int4_scheme(weights, export)
    stored_as = element(weights)
    require("quark", weights, qscheme=("per_tensor", "per_channel", "per_group", "per_block"))
    strategy = weights["qscheme"].removeprefix("per_")
    rows, size = tile_of("quark", strategy, weights.get("group_size"), weights.get("block_size"))
    if strategy == "channel":
        require("quark", weights, ch_axis=0)
    if not inputs:
        return Scheme(stored_as, (rows,), size)
    rounded_to, dynamic = element(inputs), inputs["is_dynamic"]
    dynamic_kinds = "per_tensor", "per_channel", "per_group"
    require("quark", inputs, qscheme=dynamic_kinds if dynamic else "per_tensor")
    if rounded_to is Element.FP4:
        require("quark FP4", inputs, scale_calculation_mode="even")
    _, input_group = tile_of(
        "quark", inputs["qscheme"].removeprefix("per_"), inputs.get("group_size")
    )
    return Scheme(stored_as, (rows,), size, InputQuant(rounded_to, input_group), not dynamic)


def _int4_scheme(weights: Fields, export: Fields) -> Scheme:
    name = f"quark {weights['dtype']}"
    require(name, export, pack_method=("reorder", "order"))
    require(name, weights, is_dynamic=False, scale_format="float32", zero_point_type="int32")
    strategy = weights.get("qscheme")
    if strategy not in ("per_channel", "per_group"):
        raise ForeignFormat(f"{name} with qscheme={strategy!r}")
    require(name, weights, ch_axis=0 if strategy == "per_channel" else (1, -1))
    _, size = tile_of(name, strategy.removeprefix("per_"), weights.get("group_size"))
    signed = weights["dtype"] == "int4"
    packing = Packing(
        Layout.QUARK,
        symmetric=signed and weights.get("symmetric") is True,
        interleaved=export.get("pack_method") != "order",
        signed=signed,
    )
    return Scheme(Element.INT4, (1,), size, packing=packing)
