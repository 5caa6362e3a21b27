"""What both shells' dry runs share. A dry run takes a host as far as its resolved config.

Each shell's dry_run.py has `import_host`, `parse`, `configure` and `meta_cache`. They change the
process for good, so `doctor` calls them in one that it throws away, after `prepare_process`.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch

from atom_plugin import activation
from atom_plugin.contract import Limits
from atom_plugin.hosts import cards, images
from atom_plugin.hosts.parallelism import Parallelism
from atom_plugin.models.config_file import read_raw
from atom_plugin.models.model import Uses
from atom_plugin.speculation.config import Speculation


@dataclass(frozen=True)
class Resolved:
    """On its own, this is a model that the host's code would serve."""

    path: str
    revision: str | None
    ranks: int  # on this machine


@dataclass(frozen=True)
class Serving(Resolved):
    """What a host would ask of a model of ours, and the memory that it would allow."""

    fields: Mapping[str, Any]
    dtype: torch.dtype
    kv_dtype: str
    limits: Limits
    parallelism: Parallelism
    stage_layers: Sequence[range]
    block_size: int
    memory_fraction: float | None  # of the device, for weights and KV. None is our CPU default.
    lowers_context: bool  # to what the cache holds. Otherwise the host would stop.
    speculation: Speculation | None
    # The operator may have set the cache's size, or only limited it.
    uses: Uses
    kv_bytes: int | None = None
    kv_tokens: int | None = None
    most_kv_tokens: int | None = None


def prepare_process(card: cards.Card | None) -> None:
    """Call it before the host is imported. Without a card, the host sees this machine."""
    if activation.mode() == "off":
        os.environ["ATOM_PLUGIN"] = "1"
    for name in ("VLLM_HOST_IP", "SGLANG_HOST_IP"):  # or they probe a public address for it
        os.environ.setdefault(name, "127.0.0.1")
    if card:
        cards.answer_device_queries(card)
        cards.leave_gpu_libraries_empty()


def has_weights(model: str) -> bool:
    """A dry run reads a checkpoint's other files only if it is a folder that holds weights."""
    return any(any(Path(model).glob(each)) for each in ("*.safetensors", "pytorch_model*.bin"))


def do_without_other_files(args: Any, model: str) -> None:
    """Changes the parsed flags, which both hosts name alike, so that config.json is enough."""
    raw = read_raw(model, args.revision)
    if has_weights(model):
        return
    images.known_by_config_alone.add(model)
    args.skip_tokenizer_init = True
    if not _has_config_code(model, args.revision, raw):
        args.trust_remote_code = False  # The host's own class for that model type reads it.
    parts = raw, raw.get("text_config") or {}
    named = any(part.get("dtype") or part.get("torch_dtype") for part in parts)
    if args.dtype == "auto" and not named:
        args.dtype = "bfloat16"  # Start-up would take the weights' dtype.


def _has_config_code(model: str, revision: str | None, raw: Mapping[str, Any]) -> bool:
    match raw:
        case {"auto_map": {"AutoConfig": str() as named}} if "--" not in named:
            file = f"{named.partition('.')[0]}.py"
        case _:
            return True
    if Path(model).is_dir():
        return Path(model, file).is_file()
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return isinstance(huggingface_hub.try_to_load_from_cache(model, file, None, revision), str)
    return True
