"""Finds a checkpoint's weight files, in a folder or on the hub."""

import fnmatch
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from atom_plugin.errors import AtomError, CheckpointError
from atom_plugin.weights.hub import folder_with

_SAFETENSORS = "model.safetensors"
_PICKLE = "pytorch_model.bin"
# Often stored beside a model's shards: Mistral's own copy, a LoRA adapter, and other exports.
_NOT_SHARDS = ("consolidated*", "adapter_*", ".*", "*/*")


class NoSafetensors(AtomError):
    fix = "convert the checkpoint with transformers' save_pretrained, or choose one that has them"

    def __init__(self, model: str) -> None:
        super().__init__(f"{model} has no safetensors files, and no {_PICKLE} that we can list")


class OnlyPickles(NoSafetensors):
    """On the hub. They load, but have no header that could be read without downloading them."""


def locate(model: str, revision: str | None = None, cache_dir: str | None = None) -> list[Path]:
    """The files that hold the weights, downloaded if `model` is not a folder."""

    def fetch(*names: str, ignore: Sequence[str] = ()) -> Path:
        return folder_with(model, names, ignore, revision, cache_dir)

    def whole_or_listed(whole: str) -> list[str]:
        index = f"{whole}.index.json"
        folder = fetch(whole, index)
        if (folder / whole).is_file():
            return [whole]
        return _listed_shards(folder / index) if (folder / index).is_file() else []

    def unlisted() -> list[str]:
        folder = fetch("*.safetensors", ignore=_NOT_SHARDS)
        return unlisted_shards(path.name for path in folder.iterdir())

    shards = whole_or_listed(_SAFETENSORS) or unlisted() or whole_or_listed(_PICKLE)
    if not shards:
        raise NoSafetensors(model)
    folder = fetch(*shards)
    if missing := [name for name in shards if not (folder / name).is_file()]:
        raise CheckpointError(f"checkpoint {model} is incomplete: it lacks {', '.join(missing)}")
    return [folder / name for name in shards]


def unlisted_shards(names: Iterable[str]) -> list[str]:
    """Which of these files hold the weights of a checkpoint that has no index."""
    found = fnmatch.filter(names, "*.safetensors")
    return sorted(name for name in found if not any(fnmatch.fnmatch(name, p) for p in _NOT_SHARDS))


def _listed_shards(index: Path) -> list[str]:
    fix = "download it again. Shards in safetensors are also found without an index"
    try:
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} is not an index of shards: {error!r}", fix) from error
    if not shards or not all(isinstance(name, str) for name in shards):
        raise CheckpointError(f"the weight_map in {index} names no files", fix)
    return shards
