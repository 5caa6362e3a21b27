"""Reads config.json's quantization_config, in each format's own words, into one kind of scheme."""

import fnmatch
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from atom_plugin.errors import AtomError, ConfigError
from atom_plugin.quantised import Element, InputQuant
from atom_plugin.weights.integers import INTEGER_FORMATS, IntegerFormat

GROUP_UNIT = 32  # every kernel takes inputs in chunks of this
Fields = Mapping[str, Any]


class ForeignFormat(AtomError):
    """A format, or an option of one, that our kernels do not read. A host's might."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the quantisation format {name} is not supported")


@dataclass(frozen=True)
class Scheme:
    element: Element
    # The outputs that may share a scale, None being all. The scale's shape says which it is.
    rows: tuple[int | None, ...]
    group: int | None  # and the inputs
    input_quant: InputQuant | None = None
    static: bool = False  # the checkpoint holds the rounding's scale

    @property
    def groups(self) -> list[int]:
        """As `Quantised.groups`."""
        sizes = self.group, self.input_quant.group if self.input_quant else None
        return [size for size in sizes if size]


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
        return math.lcm(*(size for _, scheme in self.rules if scheme for size in scheme.groups))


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


Rules = Iterable[tuple[str, Scheme | None]]
_MXFP4 = Scheme(Element.FP4, (1,), 32)


def _fp8(fields: Fields) -> Rules:
    _require("fp8", fields, fmt=("e4m3", "float8_e4m3fn"), activation_scheme=("dynamic", "static"))
    _require("fp8", fields, scale_fmt=("float", "ue8m0"), store_dtype="fp8")
    rows, group = _block("fp8", fields.get("weight_block_size"))
    static = fields.get("activation_scheme") == "static"
    input_quant = InputQuant(
        Element.FP8, None if static else group, fields.get("scale_fmt") == "ue8m0"
    )
    for names in ("ignored_layers", "modules_to_not_convert"):
        yield from _excluded_with_children(fields.get(names))
    yield "", Scheme(Element.FP8, (rows,) if rows else (None, 1), group, input_quant, static)


def _gpt_oss(fields: Fields) -> Rules:
    yield from _excluded_with_children(fields.get("modules_to_not_convert"))
    yield "", _MXFP4


def _compressed_tensors(fields: Fields) -> Rules:
    name = "compressed-tensors"
    _require(name, fields, quantization_status=("compressed", "frozen"), transform_config={})
    _require(f"{name} with sparsity", fields.get("sparsity_config") or {}, format="dense")
    yield from _excluded(fields.get("ignore"), _exact_or_regex)
    rules = []
    for group in (fields.get("config_groups") or {}).values():
        stored = group.get("format") or fields.get("format")
        if group.get("weights"):
            scheme = _compressed_scheme(f"{name} {stored}", stored, group)
            rules += [(target, scheme) for target in _names(group["targets"])]
    # Names count before patterns, and those before the class.
    for target, scheme in sorted(rules, key=lambda r: (r[0] == "Linear", r[0].startswith("re:"))):
        yield "" if target == "Linear" else _exact_or_regex(target), scheme


def _compressed_scheme(name: str, stored: str | None, group: Fields) -> Scheme:
    def element(args: Fields) -> Element:
        _require(name, args, num_bits=8, symmetric=True, type=("int", "float"))
        _require(name, args, scale_dtype=("torch.float32", "torch.bfloat16", "torch.float16"))
        return Element.FP8 if args.get("type") == "float" else Element.INT8

    weights, inputs = group["weights"], group.get("input_activations")
    stored_as = element(weights)
    layouts = "float-quantized", "int-quantized", "naive-quantized", "pack-quantized"
    _require(name, {"format": stored, **group}, format=layouts, output_activations=None)
    _require(name, weights, strategy=("tensor", "channel", "group", "block"))
    _require(name, weights, actorder=("weight", "static", False))
    rows, size = _tile(
        name, weights["strategy"], weights.get("group_size"), weights.get("block_structure")
    )
    if not inputs:
        return Scheme(stored_as, (rows,), size)
    dynamic = inputs.get("dynamic")
    _require(name, inputs, strategy=("tensor", "token", "group") if dynamic else "tensor")
    _, input_group = _tile(name, inputs["strategy"], inputs.get("group_size"))
    return Scheme(stored_as, (rows,), size, InputQuant(element(inputs), input_group), not dynamic)


def _quark(fields: Fields) -> Rules:
    _require("quark", fields.get("export") or {}, weight_format="real_quantized")
    algorithms = fields.get("algo_config") or []
    for algorithm in [algorithms] if isinstance(algorithms, Mapping) else algorithms:  # before 0.10
        _require_folded_in(algorithm)
    yield from _excluded(fields.get("exclude"), _glob_or_regex)
    for pattern, layer in (fields.get("layer_quant_config") or {}).items():
        yield _glob_or_regex(pattern), _quark_scheme(layer)
    default = (fields.get("layer_type_quant_config") or {}).get("Linear")
    default = default or fields["global_quant_config"]
    _require("quark", default, output_tensors=None)  # on one layer, it is the KV cache's
    yield "", _quark_scheme(default)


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


def _quark_spec(spec: Any) -> Fields | None:
    """How one tensor is quantised, in today's words. It may be a list of stages."""
    if isinstance(spec, list):
        if len(spec) > 1:
            raise ForeignFormat("quark with several stages, such as NVFP4")
        spec = spec[0] if spec else None
    if not spec:
        return None
    renamed = {"dynamic": "is_dynamic", "axis": "ch_axis"}
    return {renamed.get(key, key): value for key, value in spec.items()}


def _quark_scheme(layer: Fields) -> Scheme | None:
    def element(spec: Fields) -> Element:
        _require("quark", spec, dtype=("fp4", "fp8_e4m3"), symmetric=True)
        if spec["dtype"] == "fp8_e4m3":
            _require("quark FP8", spec, scale_format="float32")
            return Element.FP8
        _require("quark FP4", spec, qscheme="per_group", group_size=32, scale_format="e8m0")
        return Element.FP4

    weights, inputs = _quark_spec(layer.get("weight")), _quark_spec(layer.get("input_tensors"))
    _require("quark", layer, bias=None)
    if not weights:
        return None
    stored_as = element(weights)
    _require("quark", weights, qscheme=("per_tensor", "per_channel", "per_group", "per_block"))
    strategy = weights["qscheme"].removeprefix("per_")
    rows, size = _tile("quark", strategy, weights.get("group_size"), weights.get("block_size"))
    if strategy == "channel":
        _require("quark", weights, ch_axis=0)
    if not inputs:
        return Scheme(stored_as, (rows,), size)
    rounded_to, dynamic = element(inputs), inputs["is_dynamic"]
    dynamic_kinds = "per_tensor", "per_channel", "per_group"
    _require("quark", inputs, qscheme=dynamic_kinds if dynamic else "per_tensor")
    if rounded_to is Element.FP4:
        _require("quark FP4", inputs, scale_calculation_mode="even")
    _, input_group = _tile(
        "quark", inputs["qscheme"].removeprefix("per_"), inputs.get("group_size")
    )
    return Scheme(stored_as, (rows,), size, InputQuant(rounded_to, input_group), not dynamic)


_READERS: dict[str, Callable[[Fields], Rules]] = {
    "fp8": _fp8,
    "mxfp4": _gpt_oss,
    "compressed-tensors": _compressed_tensors,
    "compressed_tensors": _compressed_tensors,
    "quark": _quark,
}


def _require(format_name: str, fields: Fields, **known: Any) -> None:
    """Each field is unset, or has the value given, or one of a tuple of them."""
    for name, allowed in known.items():
        value = fields.get(name)
        if value is not None and value not in (allowed if type(allowed) is tuple else [allowed]):
            raise ForeignFormat(f"{format_name} with {name}={value!r}")


def _tile(
    format_name: str, strategy: str, group_size: int | None, block: list[int] | None = None
) -> tuple[int | None, int | None]:
    """The rows and the columns that share a scale, None being all."""
    if strategy == "block":
        return _block(format_name, block or [])
    columns = _group(format_name, group_size) if strategy == "group" else None
    return None if strategy == "tensor" else 1, columns


def _group(format_name: str, size: int | None) -> int:
    if type(size) is not int or size <= 0 or size % GROUP_UNIT:
        raise ForeignFormat(f"{format_name} in groups of {size!r}")
    return size


def _block(format_name: str, sizes: list[int] | None) -> tuple[int | None, int | None]:
    if sizes is None:
        return None, None
    rows, columns = sizes
    if type(rows) is not int or rows <= 0:
        raise ForeignFormat(f"{format_name} in blocks of {sizes}")
    return rows, _group(format_name, columns)


def _names(names: Any) -> list[str]:
    if not isinstance(names, list):
        raise TypeError(f"{names!r} is not a list of modules")
    return names


def _excluded(names: Any, as_regex: Callable[[str], str]) -> Rules:
    """One pattern for them all, since a large model lists hundreds."""
    if names:
        yield "|".join(f"(?:{as_regex(name)})" for name in _names(names)), None


def _exact_or_regex(name: str) -> str:
    return name[3:] if name.startswith("re:") else f"{re.escape(name)}$"


def _glob_or_regex(name: str) -> str:
    return name[3:] if name.startswith("re:") else fnmatch.translate(name)


def _excluded_with_children(names: Any) -> Rules:
    """A name may begin after any dot. To search for that dot once for each name takes minutes."""
    for any_name, _ in _excluded(names, lambda name: ".*".join(map(re.escape, name.split("*")))):
        yield rf"(.*\.)?(?:{any_name})(\.|$)", None
