"""Hands out a checkpoint's tensors by name, and accounts for every one of them."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from atom_plugin.errors import CheckpointError
from atom_plugin.weights.index import Stored

FLOATS = ("F64", "F32", "F16", "BF16")
_SIZED_ALIKE = {1: torch.uint8, 2: torch.bfloat16, 4: torch.float32, 8: torch.float64}
# Older exports store these, but they follow from the config.
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_VISION = ("vision_tower.", "multi_modal_projector.", "mm_projector.", "visual.")


class Checkpoint:
    """On the meta device it reads nothing, and only checks names and shapes."""

    def __init__(
        self, index: Mapping[str, Stored], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.dtype = dtype
        self.device = device
        # By our name for each: its name in the file, and what is stored.
        self._unread = {
            text_name(name): (name, stored)
            for name, stored in index.items()
            if not is_of_tower(name)
        }
        self._may_be_zeros: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def nest_bare_names(self) -> None:
        self._unread = {nested_name(name): each for name, each in self._unread.items()}

    def stored(self, name: str) -> Stored:
        if name not in self._unread:
            raise CheckpointError(f"the checkpoint is incomplete: it lacks the tensor {name}")
        return self._unread[name][1]

    def stored_name(self, name: str) -> str:
        """As the file and the quantization_config spell it."""
        return self._unread[name][0] if name in self._unread else name

    def either(self, *spellings: str) -> str:
        return next((name for name in spellings if name in self), spellings[0])

    def view(self, name: str, *shape: int, dtypes: Sequence[str] = FLOATS) -> Tensor:
        """The tensor as it lies in its file. Cut it first, and `load` reads only that part."""
        stored = self.stored(name)
        name, _ = self._unread.pop(name)
        if stored.dtype not in dtypes:
            expected = "a float" if dtypes == FLOATS else " or ".join(dtypes)
            raise CheckpointError(
                f"tensor {name} is {stored.dtype}, but the config implies {expected}"
            )
        if stored.shape != shape:
            found, wanted = list(stored.shape), list(shape)
            raise CheckpointError(
                f"tensor {name} has shape {found}, but the config implies {wanted}"
            )
        if self.device.type == "meta" or stored.path is None:
            return torch.empty(shape, dtype=_SIZED_ALIKE[stored.itemsize], device="meta")
        return stored.read(name)

    def load(self, view: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dense = torch.contiguous_format
        return view.to(self.device, dtype or self.dtype, copy=True, memory_format=dense)

    def take(self, name: str, *shape: int) -> Tensor:
        return self.load(self.view(name, *shape))

    def discard(self, names: Iterable[str]) -> None:
        for name in names:
            self._unread.pop(name, None)

    def allow_zeros(self, name: str) -> None:
        """If nothing asks for this tensor, it may be there all the same, as long as it is zeros."""
        if name in self._unread:
            self._may_be_zeros.add(name)

    def skip(self, *prefixes: str) -> None:
        self._unread = {k: v for k, v in self._unread.items() if not k.startswith(prefixes)}

    def finish(self) -> None:
        """A tensor that nothing asked for means that this is not the model we built."""
        for name in self._may_be_zeros & self._unread.keys():
            stored_name, stored = self._unread[name]
            if self.device.type == "meta" or not stored.read(stored_name).any():
                del self._unread[name]
        if surplus := sorted(name for name in self._unread if not name.endswith(_DERIVED)):
            shown = ", ".join(surplus[:5]) + (", ..." if len(surplus) > 5 else "")
            raise CheckpointError(
                f"the checkpoint has tensors that its config does not explain: {shown}"
            )


def is_of_tower(name: str) -> bool:
    """Whether the tensor is a vision tower's, which is the host's to load."""
    return name.removeprefix("model.").startswith(_VISION)


def nested_name(name: str) -> str:
    """A model that was saved without a head has no prefix for its body."""
    return f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name


def text_name(name: str) -> str:
    """A multimodal checkpoint nests its text model in one of two ways."""
    return name.removeprefix("language_model.").replace("model.language_model.", "model.", 1)
