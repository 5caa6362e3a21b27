"""Mends the transformers config that a host has read, so that it says what the operator meant."""

import copy
from collections.abc import Mapping
from typing import Any

from atom_plugin.errors import AtomError, ConfigError
from atom_plugin.hosts import quantisation
from atom_plugin.models.config_file import read_raw, served_text, text_architecture
from atom_plugin.models.config_values import check_values
from atom_plugin.weights.files import NoSafetensors
from atom_plugin.weights.index import read_index, stored_dtype
from atom_plugin.weights.online_config import ONLINE_CONFIG

_ROPE = ("rope_scaling", "rope_parameters")
_NOT_SCALING = ("rope_theta", "partial_rotary_factor")
_HOSTS_ADDITIONS = ("encoder_only", "language_only", "language_model_only")


def fields_of(hf_config: Any) -> dict[str, Any]:
    """The config as our models read it."""
    hf_config = served_text(hf_config)
    fields = {
        name: value
        for name, value in hf_config.to_dict().items()
        if name not in _HOSTS_ADDITIONS and not name.startswith("atom_")
    }
    if online := getattr(hf_config, quantisation.ONLINE_FIELD, None):
        fields[ONLINE_CONFIG] = online
    return {**fields, "quantization_config": quantisation.hidden_format(hf_config)}


def apply_overrides(
    hf_config: Any, overrides: Mapping[str, Any], model: str, revision: str | None
) -> None:
    """Gives `overrides` the effect that they would have in config.json.

    A host sets them on the parsed config. Keys that transformers derives from them then keep their
    old values, and a new RoPE scaling takes the model's RoPE base away with the old one.
    """
    check_values(overrides)
    raw = read_raw(model, revision)
    if text_architecture(raw):  # `hf_config` is that of its text part.
        raw, overrides = raw["text_config"], {**overrides, **overrides.get("text_config", {})}
        overrides = {name: overrides[name] for name in overrides.keys() - {"text_config"}}
    before = _parse(type(hf_config), raw)
    edited = {**raw, **overrides}
    for name in (*_ROPE, *_NOT_SCALING):
        edited.pop(name, None)
    stored = before.get("rope_parameters") or {}
    if "full_attention" in stored:
        edited["rope_parameters"] = _overridden_ropes(stored, overrides)
    else:
        edited["rope_scaling"] = rope = _overridden_rope(stored, overrides)
        # Configs that come with their own code read the older spelling.
        edited |= {name: rope[name] for name in _NOT_SCALING if name in rope}
    after = _parse(type(hf_config), edited)
    for name, value in after.items():
        if name not in _ROPE and value != before.get(name):
            setattr(hf_config, name, value)
    hf_config.rope_parameters = after["rope_parameters"]


def fill_in_dtype(hf_config: Any, model: str, revision: str | None) -> None:
    """For --dtype auto. Where the config names none, a host guesses, and fp16 can overflow."""
    if hf_config.dtype is not None:
        return
    import torch

    try:
        found = stored_dtype(read_index(model, revision))
    except NoSafetensors:
        return  # A fallback model may have other files. Ours is refused when it loads.
    except AtomError as error:
        raise AtomError(error.cause, f"{error.fix}, or pass --dtype") from error
    hf_config.dtype = getattr(torch, found) if found else None


def _overridden_ropes(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Where each type of layer has its own. An override that names none is for full attention."""
    given = overrides.get("rope_parameters") or {}
    by_type = {kind: {"rope_parameters": given[kind]} for kind in stored if kind in given}
    by_type = by_type or {"full_attention": dict(overrides)}
    return {kind: _overridden_rope(rope, by_type.get(kind, {})) for kind, rope in stored.items()}


def _overridden_rope(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    rope = dict(stored)
    for name in filter(overrides.__contains__, _ROPE):
        given = overrides[name] or {"rope_type": "default"}
        kind = given.get("rope_type", given.get("type"))
        if kind not in (None, rope.get("rope_type")):  # The old scaling's keys mean nothing to it.
            rope = {key: rope[key] for key in _NOT_SCALING if key in rope} | {"rope_type": kind}
        rope |= given
    return rope | {name: overrides[name] for name in _NOT_SCALING if name in overrides}


def _parse(config_class: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return vars(config_class.from_dict(copy.deepcopy(dict(fields))))
    except Exception as error:  # transformers' validators share no base class.
        cause = " ".join(str(error).split())
        raise ConfigError(f"config.json is not valid with its overrides: {cause}") from error
