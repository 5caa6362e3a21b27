"""The format of compressed-tensors and llm-compressor."""

from atom_plugin.quantised import Element, InputQuant
from atom_plugin.weights.formats.fields import (
    Fields,
    ForeignFormat,
    Rules,
    exact_or_regex,
    excluded,
    module_names,
    require,
    tile_of,
)
from atom_plugin.weights.formats.scheme import Layout, Packing, Scheme

_SCALE_DTYPES = "torch.float32", "torch.bfloat16", "torch.float16"
_ACT_ORDER = "group", "dynamic", True  # The other orders change only the calibration.


def compressed_tensors_rules(fields: Fields) -> Rules:
    name = "compressed-tensors"
    require(name, fields, quantization_status=("compressed", "frozen"), transform_config={})
    require(f"{name} with sparsity", fields.get("sparsity_config") or {}, format="dense")
    yield from excluded(fields.get("ignore"), exact_or_regex)
    rules = []
    for group in (fields.get("config_groups") or {}).values():
        stored = group.get("format") or fields.get("format")
        if group.get("weights"):
            read = _int4_scheme if group["weights"].get("num_bits") == 4 else _8_bit_scheme
            scheme = read(f"{name} {stored}", stored, group)
            rules += [(target, scheme) for target in module_names(group["targets"])]
    # Names count before patterns, and those before the class.
    for target, scheme in sorted(rules, key=lambda r: (r[0] == "Linear", r[0].startswith("re:"))):
        yield "" if target == "Linear" else exact_or_regex(target), scheme


def _8_bit_scheme(name: str, stored: str | None, group: Fields) -> Scheme:
    def element(args: Fields) -> Element:
        require(name, args, num_bits=8, symmetric=True, type=("int", "float"))
        require(name, args, scale_dtype=_SCALE_DTYPES)
        return Element.FP8 if args.get("type") == "float" else Element.INT8

    weights, inputs = group["weights"], group.get("input_activations")
    stored_as = element(weights)
    layouts = "float-quantized", "int-quantized", "naive-quantized", "pack-quantized"
    require(name, {"format": stored, **group}, format=layouts, output_activations=None)
    require(name, weights, strategy=("tensor", "channel", "group", "block"))
    require(name, weights, actorder=("weight", "static", False))
    rows, size = tile_of(
        name, weights["strategy"], weights.get("group_size"), weights.get("block_structure")
    )
    if not inputs:
        return Scheme(stored_as, (rows,), size)
    dynamic = inputs.get("dynamic")
    require(name, inputs, strategy=("tensor", "token", "group") if dynamic else "tensor")
    _, input_group = tile_of(name, inputs["strategy"], inputs.get("group_size"))
    return Scheme(stored_as, (rows,), size, InputQuant(element(inputs), input_group), not dynamic)


def _int4_scheme(name: str, stored: str | None, group: Fields) -> Scheme:
    weights = group["weights"]
    require(name, weights, type="int", strategy=("channel", "group"), scale_dtype=_SCALE_DTYPES)
    name = f"{name} INT4"
    require(name, {"format": stored}, format="pack-quantized")
    require(name, weights, symmetric=(True, False), dynamic=False)
    require(name, weights, actorder=("weight", "static", False, *_ACT_ORDER))
    if group.get("input_activations") or group.get("output_activations"):
        raise ForeignFormat(f"{name} with quantised activations")
    for target in module_names(group["targets"]):
        if target != "Linear" and target[:1].isupper():  # a class, such as Embedding
            raise ForeignFormat(f"{name} on {target}")
    _, size = tile_of(name, weights["strategy"], weights.get("group_size"))
    packing = Packing(
        Layout.COMPRESSED_TENSORS,
        symmetric=weights.get("symmetric") is not False,
        act_order=size is not None and weights.get("actorder") in _ACT_ORDER,
    )
    return Scheme(Element.INT4, (1,), size, packing=packing)
