"""GPTQ and AWQ, as AutoGPTQ, AutoAWQ and GPTQModel describe them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from atom_plugin.quantised import Element
from atom_plugin.weights.formats.fields import (
    Fields,
    ForeignFormat,
    Rules,
    excluded_with_children,
    group_of,
    require,
)
from atom_plugin.weights.formats.scheme import Layout, Packing, Scheme

# Older spellings, which count only where today's is missing.
_RENAMED = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}
_FLAG = True, False


def gptq_rules(fields: Fields) -> Rules:
    return _rules("gptq", fields, _gptq_packing)


def awq_rules(fields: Fields) -> Rules:
    return _rules("awq", fields, _awq_packing)


def _rules(name: str, fields: Fields, packing_of: Callable[[Fields], Packing]) -> Rules:
    fields = {new: fields[old] for old, new in _RENAMED.items() if old in fields} | dict(fields)
    default = _scheme(name, fields, packing_of(fields))
    yield from excluded_with_children(fields.get("modules_to_not_convert"))
    # GPTQModel's overrides for some modules. Those that exclude count first.
    overrides = fields.get("dynamic") or {}
    yield from ((pattern[2:], None) for pattern in overrides if pattern.startswith("-:"))
    for pattern, changes in overrides.items():
        if not pattern.startswith("-:"):
            own = {**fields, **changes}
            scheme = _override(f"{name} for {pattern}", own, packing_of(own))
            yield pattern.removeprefix("+:"), scheme
    yield "", default


def _scheme(name: str, fields: Fields, packing: Packing) -> Scheme:
    if fields.get("bits") != 4:
        raise ForeignFormat(f"{name} with bits={fields.get('bits')!r}")
    require(name, fields, pack_dtype=("int32", "torch.int32"))
    require(name, fields, rotation=None, activation=None, adapter=None)  # steps left to run
    size = fields.get("group_size")
    return Scheme(Element.INT4, (1,), None if size == -1 else group_of(name, size), packing=packing)


def _override(name: str, fields: Fields, packing: Packing) -> Scheme:
    """GPTQModel quantises a head to 8 bits unless it is told otherwise."""
    if fields["bits"] != 8 or packing.layout is not Layout.GPTQ:
        return _scheme(name, fields, packing)
    if packing.act_order or not packing.symmetric:
        raise ForeignFormat(
            f"{name} with bits=8 and {'desc_act' if packing.act_order else 'zero points'}"
        )
    return replace(_scheme(name, {**fields, "bits": 4}, packing), element=Element.INT8)


def _gptq_packing(fields: Fields) -> Packing:
    require("gptq", fields, is_marlin_format=False, sym=_FLAG, desc_act=_FLAG, static_groups=_FLAG)
    version = _layout("gptq", fields, ("gptq", "gptq_v2"))
    in_order = fields.get("static_groups") or fields.get("group_size") == -1
    return Packing(
        Layout.GPTQ,
        symmetric=bool(fields.get("sym")),
        act_order=bool(fields.get("desc_act")) and not in_order,
        zero_points_less_one=version == "gptq",
    )


def _awq_packing(fields: Fields) -> Packing:
    require("awq", fields, zero_point=_FLAG, sym=_FLAG, pack_method="reorder")
    if fields.get("backend") == "llm-awq":  # Its other values choose among kernels.
        raise ForeignFormat("awq in the layout of llm-awq")
    _layout("awq", fields, ("gemm",))
    symmetric = fields.get("sym", fields.get("zero_point") is False)
    return Packing(Layout.AWQ, bool(symmetric), interleaved=True)


def _layout(name: str, fields: Fields, known: tuple[str, ...]) -> str:
    """It has three spellings. The first that is `known` is the default."""
    given: dict[str, Any] = {
        key: fields.get(key) for key in ("format", "checkpoint_format", "version")
    }
    given = {key: str(value).lower() for key, value in given.items() if value is not None}
    require(name, given, **dict.fromkeys(given, known))
    if len(set(given.values())) > 1:
        raise ForeignFormat(f"{name} with {' and '.join(f'{k}={v!r}' for k, v in given.items())}")
    return next(iter(given.values()), known[0])
