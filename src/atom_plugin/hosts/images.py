"""Images go through the host's own processor and vision tower, and then into our model."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from atom_plugin import machine
from atom_plugin.errors import AtomError, CheckpointError
from atom_plugin.kernels.selection import on_gpu
from atom_plugin.log import logger
from atom_plugin.models.config_file import TAKES_IMAGES, text_architecture
from atom_plugin.models.registry import WITH_IMAGES
from atom_plugin.weights.checkpoint import FLOATS, is_of_tower
from atom_plugin.weights.index import Stored, read_index

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TEXT_ONLY = "pass --language-model-only to serve text alone"

Weights = Iterable[tuple[str, Tensor]]
known_by_config_alone: set[str] = set()  # A dry run takes these checkpoints to be complete.


def can_serve(
    fields: Mapping[str, Any], model: str, revision: str | None, hosts_lack: str | None = None
) -> bool:
    """Whether this checkpoint has all that images need, around a text model of ours."""
    if not text_architecture(fields) or fields["architectures"][0] not in WITH_IMAGES:
        return False
    if lack := hosts_lack or (None if model in known_by_config_alone else _lack(model, revision)):
        logger.warning("atom: our model cannot take this checkpoint's images: %s", lack)
    return not lack


def _lack(model: str, revision: str | None) -> str | None:
    from transformers.utils import cached_file

    options: dict[str, Any] = {"revision": revision, "_raise_exceptions_for_missing_entries": False}
    if not any(cached_file(model, name, **options) for name in _PROCESSOR_FILES):
        return f"it has no {' or '.join(_PROCESSOR_FILES)}"
    try:
        index = read_index(model, revision)
    except AtomError as error:
        return error.cause
    dtypes = {stored.dtype for name, stored in index.items() if is_of_tower(name)}
    if not dtypes:
        return "it has no vision tower"
    return None if dtypes <= set(FLOATS) else "its vision tower is quantised"


def around(whole: Any, text: Any) -> Any:
    """The `whole` config, for the host, with `text` in it as we have read it."""
    whole.text_config = text
    vars(whole).pop("quantization_config", None)
    setattr(whole, TAKES_IMAGES, True)
    return whole


def load_tower(
    tower: torch.nn.Module, load: Callable[[Weights], object], index: Mapping[str, Stored]
) -> None:
    """The hosts' loaders may pass over a tensor that is missing, so each is marked first."""
    parameters = dict(tower.named_parameters())
    for parameter in parameters.values():
        parameter.data.fill_(torch.nan)
    try:
        load((name, stored.read(name)) for name, stored in index.items() if is_of_tower(name))
    except (AssertionError, KeyError, RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise CheckpointError(
            f"the host cannot load the vision tower: {cause}", _TEXT_ONLY
        ) from error
    if unset := [name for name, parameter in parameters.items() if parameter.isnan().any()]:
        raise CheckpointError(f"the checkpoint has no value for the tower's {unset[0]}", _TEXT_ONLY)


@contextlib.contextmanager
def on_all_cores() -> Iterator[None]:
    """For the tower. Between our own kernels, torch keeps to one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if on_gpu() else machine.usable_cores())
    try:
        yield
    finally:
        torch.set_num_threads(threads)
