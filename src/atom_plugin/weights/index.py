"""What a checkpoint holds, read from its safetensors headers alone."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from safetensors import SafetensorError, safe_open

from atom_plugin.errors import AtomError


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
    index = {}
    for path in files:
        with open_file(path) as file:
            for name in file.offset_keys():
                header = file.get_slice(name)
                index[name] = Stored(tuple(header.get_shape()), header.get_dtype(), path)
    return index


def index_hub(model: str) -> dict[str, Stored]:
    files = huggingface_hub.get_safetensors_metadata(model).files_metadata.values()
    tensors = (each for file in files for each in file.tensors.items())
    return {name: Stored(tuple(header.shape), header.dtype) for name, header in tensors}


def open_file(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise AtomError(f"{path} is truncated or damaged ({error}): download it again") from error
