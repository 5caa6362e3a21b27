"""Which of a hybrid's layers are recurrent, and how large. The hosts ask before it is built."""

from dataclasses import replace

import torch

from atom_plugin.contract import DeltaNetSpec
from atom_plugin.errors import ConfigError
from atom_plugin.models.config import Config
from atom_plugin.weights.sharding import delta_net_share


def is_recurrent(config: Config, layer: int) -> bool:
    interval = config.get("full_attention_interval", 4)
    if kind := config.of_layer("layer_types", layer, ("linear_attention", "full_attention")):
        return kind == "linear_attention"
    return (layer + 1) % interval != 0


def recurrent_layers(config: Config) -> list[int]:
    return [layer for layer in range(config["num_hidden_layers"]) if is_recurrent(config, layer)]


def require_both_kinds(config: Config, layers: range) -> None:
    """Neither host can size a cache for one kind alone."""
    if len({is_recurrent(config, layer) for layer in layers}) < 2:
        raise ConfigError(
            f"layers {layers.start} to {layers.stop - 1} are all of one kind, and we need both"
            " linear_attention and full_attention in a hybrid, and in each of its stages",
            "check layer_types, or choose fewer pipeline stages",
        )


def delta_net_spec(config: Config, dtype: torch.dtype) -> DeltaNetSpec:
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if value_heads % key_heads:
        raise ConfigError(
            f"config.json: linear_num_value_heads={value_heads} is not a multiple of"
            f" linear_num_key_heads={key_heads}"
        )
    return DeltaNetSpec(
        key_heads,
        value_heads,
        key_dim=config["linear_key_head_dim"],
        value_dim=config["linear_value_head_dim"],
        conv_width=config["linear_conv_kernel_dim"],
        dtype=dtype,
    )


def slot_size(config: Config, ranks: int, drafts: int) -> int:
    """Of one sequence in one layer, on each rank."""
    own = delta_net_share(delta_net_spec(config, torch.float32), ranks)
    return replace(own, max_drafts=drafts).slot_size
