"""What a checkpoint holds, read from its safetensors headers alone."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import NotASafetensorsRepoError
from safetensors import SafetensorError, safe_open

from atom_plugin.errors import AtomError, CheckpointError
from atom_plugin.weights.files import NoSafetensors, locate, unlisted_shards

_SERVED_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    path: Path | None = None  # None while it is only on the hub

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return -(-int(bits[0]) // 8) if bits else 1


def index_files(files: Iterable[Path]) -> dict[str, Stored]:
    index: dict[str, Stored] = {}
    for path in files:
        with open_file(path) as file:
            for name in file.offset_keys():
                if name in index:
                    raise CheckpointError(
                        f"tensor {name} is in both {index[name].path} and {path}",
                        "remove the files that an earlier export left",
                    )
                header = file.get_slice(name)
                index[name] = Stored(tuple(header.get_shape()), header.get_dtype(), path)
    return index


def read_index(model: str, revision: str | None = None) -> dict[str, Stored]:
    """Downloads no weights: it reads a folder, or the hub, or when offline the hub's cache."""
    try:
        if Path(model).is_dir() or huggingface_hub.constants.HF_HUB_OFFLINE:
            return index_files(locate(model, revision))
        return _index_hub(model, revision)
    except AtomError:
        raise
    except Exception as error:  # The hub's client raises those of its HTTP library.
        raise AtomError(
            f"cannot list the tensors of {model}: {' '.join(str(error).split())}",
            "try again with the hub in reach, or set HF_HUB_OFFLINE=1 to use a cached copy",
        ) from error


def stored_dtype(index: Mapping[str, Stored]) -> str | None:
    """The dtype of most unquantised weights. Scales and biases are often stored wider."""
    elements: Counter[str] = Counter()
    for name, stored in index.items():
        if stored.dtype in _SERVED_FLOATS and "scale" not in name:
            elements[_SERVED_FLOATS[stored.dtype]] += stored.elements
    return max(elements, key=elements.__getitem__, default=None)


def _index_hub(model: str, revision: str | None) -> dict[str, Stored]:
    hub = huggingface_hub.HfApi()
    try:
        files = list(hub.get_safetensors_metadata(model, revision=revision).files_metadata.values())
    except NotASafetensorsRepoError:
        names = unlisted_shards(hub.list_repo_files(model, revision=revision))
        files = [hub.parse_safetensors_file_metadata(model, n, revision=revision) for n in names]
    if not files:
        raise NoSafetensors(model)
    tensors = (each for file in files for each in file.tensors.items())
    return {name: Stored(tuple(header.shape), header.dtype) for name, header in tensors}


def open_file(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error})") from error
