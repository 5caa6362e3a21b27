"""What a checkpoint holds, read from its files' headers alone."""

import fnmatch
import math
import pickle
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub
from huggingface_hub.errors import NotASafetensorsRepoError
from safetensors import SafetensorError, safe_open

from atom_plugin.errors import AtomError, CheckpointError
from atom_plugin.weights.files import NoSafetensors, OnlyPickles, locate, unlisted_shards

if TYPE_CHECKING:
    from torch import Tensor

_SERVED_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_FROM_TORCH = {name: spelt for spelt, name in _SERVED_FLOATS.items()} | {
    "float64": "F64",
    "float8_e4m3fn": "F8_E4M3",
    "int8": "I8",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
}


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    path: Path | None = None  # None while it is only on the hub
    mapped: "Tensor | None" = field(default=None, compare=False)  # a pickle is parsed only once

    def read(self, name: str) -> "Tensor":
        if self.mapped is not None:
            return self.mapped
        assert self.path
        # Opened for each tensor, so that the mapping goes once the back end has packed it.
        with _open_safetensors(self.path) as file:
            return file.get_tensor(name)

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
        for name, stored in (_pickled if path.suffix == ".bin" else _in_safetensors)(path):
            if name in index:
                raise CheckpointError(
                    f"tensor {name} is in both {index[name].path} and {path}",
                    "remove the files that an earlier export left",
                )
            index[name] = stored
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
        listed = hub.list_repo_files(model, revision=revision)
        names = unlisted_shards(listed)
        if not names and fnmatch.filter(listed, "pytorch_model*.bin"):
            raise OnlyPickles(model) from None
        files = [hub.parse_safetensors_file_metadata(model, n, revision=revision) for n in names]
    if not files:
        raise NoSafetensors(model)
    tensors = (each for file in files for each in file.tensors.items())
    return {name: Stored(tuple(header.shape), header.dtype) for name, header in tensors}


def _in_safetensors(path: Path) -> Iterator[tuple[str, Stored]]:
    with _open_safetensors(path) as file:
        for name in file.offset_keys():
            header = file.get_slice(name)
            yield name, Stored(tuple(header.get_shape()), header.get_dtype(), path)


def _pickled(path: Path) -> Iterator[tuple[str, Stored]]:
    import torch

    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, OSError) as error:
        raise CheckpointError(
            f"{path} is damaged, predates torch 1.6, or holds code, which we never run",
            f"download it again, or {NoSafetensors.fix}",
        ) from error
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise CheckpointError(f"{path} holds more than named tensors", NoSafetensors.fix)
    for name, tensor in tensors.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        yield name, Stored(tuple(tensor.shape), _FROM_TORCH.get(dtype, dtype), path, tensor)


def _open_safetensors(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error})") from error
