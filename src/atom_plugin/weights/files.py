"""Finds a checkpoint's safetensors files, in a folder or on the hub."""

import json
from pathlib import Path

import huggingface_hub

from atom_plugin.errors import AtomError

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def locate(model: str, revision: str | None = None, cache_dir: str | None = None) -> list[Path]:
    """The files that hold the weights, downloaded if `model` is not a folder."""

    def fetch(*names: str) -> Path:
        if Path(model).is_dir():
            return Path(model)
        return Path(
            huggingface_hub.snapshot_download(
                model, revision=revision, cache_dir=cache_dir, allow_patterns=list(names)
            )
        )

    folder = fetch(_SINGLE, _INDEX)
    if (folder / _SINGLE).is_file():
        return [folder / _SINGLE]
    if not (folder / _INDEX).is_file():
        raise AtomError(f"{model} has neither {_SINGLE} nor {_INDEX}: only safetensors are read")
    shards = _shard_names(folder / _INDEX)
    folder = fetch(*shards)
    if missing := [name for name in shards if not (folder / name).is_file()]:
        raise AtomError(f"checkpoint {model} is incomplete: it lacks {', '.join(missing)}")
    return [folder / name for name in shards]


def _shard_names(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise AtomError(f"{index} is not a safetensors index: {error!r}") from error
