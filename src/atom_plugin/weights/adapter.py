"""Reads a LoRA adapter as PEFT saves it."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atom_plugin.contract import LowRank
from atom_plugin.errors import AtomError
from atom_plugin.weights.checkpoint import FLOATS, nested_name, text_name
from atom_plugin.weights.hub import folder_with
from atom_plugin.weights.index import index_files

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# We read these, or they describe training, or say which tensors there are. Any other must be unset.
_SERVED_KEYS = """
    r lora_alpha use_rslora rank_pattern alpha_pattern target_modules exclude_modules
    layers_to_transform layers_pattern task_type auto_mapping peft_version base_model_name_or_path
    revision inference_mode lora_dropout megatron_core megatron_config qalora_group_size eva_config
    runtime_config ensure_weight_tying
""".split()  # noqa: SIM905
_SERVED_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other ways to start an adapter change the base model's weights too.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


@dataclass(frozen=True)
class Adapter:
    updates: Mapping[str, LowRank]  # by our name for the module
    digest: bytes  # which tells two versions apart

    @property
    def rank(self) -> int:
        return max(len(update.a) for update in self.updates.values())


def read_adapter(path: str) -> Adapter:
    """`path` is a folder, or a name on the hub."""
    try:
        folder = folder_with(str(Path(path).expanduser()), [_CONFIG, *_WEIGHTS])
        text = (folder / _CONFIG).read_bytes()
        config = json.loads(text)
    except Exception as error:  # The hub's errors share no base class.
        raise AtomError(f"cannot read {_CONFIG}: {' '.join(str(error).split())}") from error
    _check_options(config)
    file = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if file is None:
        raise AtomError(f"there is no {' or '.join(_WEIGHTS)}")
    digest = hashlib.sha256(text)
    pairs: dict[str, dict[str, Tensor]] = {}
    for name, stored in index_files([file]).items():
        if not (parts := _TENSOR.fullmatch(name)):
            raise AtomError(f"tensor {name} is not a projection's lora_A or lora_B")
        if stored.dtype not in FLOATS or len(stored.shape) != 2 or not stored.elements:
            raise AtomError(f"tensor {name} is {stored.dtype}{list(stored.shape)}, not a matrix")
        if not (tensor := stored.read(name).contiguous()).isfinite().all():
            raise AtomError(f"tensor {name} holds NaN or infinity")
        digest.update(name.encode())
        digest.update(tensor.view(torch.uint8).numpy().data)
        pairs.setdefault(parts[1], {})[parts[2]] = tensor
    if not pairs:
        raise AtomError(f"{file.name} holds no tensors")
    updates = {
        nested_name(text_name(module)): _update(module, pair, config)
        for module, pair in pairs.items()
    }
    return Adapter(updates, digest.digest())


def _check_options(config: Any) -> None:
    if not isinstance(config, dict):
        raise AtomError(f"{_CONFIG} is not an object")
    for key, value in config.items():
        if value and key not in _SERVED_KEYS and value not in _SERVED_VALUES.get(key, ()):
            raise AtomError(f"{_CONFIG}: {key}={value!r} is not supported")
    if not isinstance(rslora := config.get("use_rslora"), bool | None):
        raise AtomError(f"{_CONFIG}: use_rslora={rslora!r} is neither true nor false")


def _update(module: str, pair: Mapping[str, Tensor], config: Mapping[str, Any]) -> LowRank:
    if lacking := {"A", "B"} - pair.keys():
        raise AtomError(f"{module} lacks its lora_{lacking.pop()}")
    a, b = pair["A"], pair["B"]
    rank = _of_module(module, config, "r", "rank_pattern")
    if not len(a) == b.shape[1] == rank:
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise AtomError(f"{module} has tensors of {shapes}, but {_CONFIG} gives it rank {rank}")
    alpha = _of_module(module, config, "lora_alpha", "alpha_pattern")
    return LowRank(a, b, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _of_module(module: str, config: Mapping[str, Any], key: str, patterns: str) -> float:
    """The first pattern that matches the end of the module's name overrides `key`."""
    try:
        overrides = (config.get(patterns) or {}).items()
        matching = (each for end, each in overrides if re.match(rf"(.*\.)?({end})$", module))
        value: Any = next(matching, config.get(key))
    except (AttributeError, re.error) as error:
        raise AtomError(f"{_CONFIG}: {patterns} must map patterns to numbers: {error}") from error
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise AtomError(f"{_CONFIG}: {key} or {patterns} gives {module} {value!r}, not a number")
    return value
