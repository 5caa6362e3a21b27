"""The config.json of an EAGLE or EAGLE-3 head: as its authors save it, or as `speculators` does."""

from collections.abc import Mapping
from typing import Any

from atom_plugin.errors import ConfigError
from atom_plugin.models.config import Config

_BLOCKS = ("llama", "mistral", "qwen2", "qwen3")
_TAPS = "eagle_aux_hidden_state_layer_ids"


def head_fields(raw: Mapping[str, Any], target: Mapping[str, Any]) -> dict[str, Any]:
    """In one spelling, with transformers' defaults. Refuses a head that does not fit its target."""
    from transformers import AutoConfig

    fields = dict(raw)
    if block := fields.pop("transformer_layer_config", None):
        fields = {"norm_before_residual": True, **fields, **block}
    options = dict(fields.pop("eagle_config", None) or {})
    if outputs := options.pop(_TAPS, None):  # There they number a layer's output, not its input.
        options[_TAPS] = [layer + 1 for layer in outputs]
    fields = options | fields
    if (model_type := fields.pop("model_type", "llama")) not in _BLOCKS:
        raise ConfigError(
            f"the head's block is {model_type}, and we have {', '.join(_BLOCKS)}",
            "choose a head that docs/speculation.md lists",
        )
    fields = AutoConfig.for_model(model_type, **fields).to_dict()
    config = Config(fields)
    config.require(num_hidden_layers=1, use_aux_hidden_state=True, fc_norm=False, layernorms=False)
    found = {
        "hidden_size": config.get("target_hidden_size", config["hidden_size"]),
        "vocab_size": config["vocab_size"],
    }
    for name, size in found.items():
        if size != target[name]:
            raise ConfigError(
                f"the head is for a {name} of {size}, and its target has {target[name]}",
                "choose a head that was trained for this model",
            )
    return fields


def tapped_layers(head: Mapping[str, Any], target: Mapping[str, Any]) -> tuple[int, ...]:
    """The target's layers whose input an EAGLE-3 head reads."""
    layers = target["num_hidden_layers"]
    taps = tuple(head.get(_TAPS) or (2, layers // 2, layers - 3))
    if not all(0 <= layer < layers for layer in taps):
        raise ConfigError(
            f"the head reads what enters layers {list(taps)}, and its target has {layers} layers",
            "choose a head that was trained for this model",
        )
    return taps
