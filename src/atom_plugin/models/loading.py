"""Builds one rank's model from a checkpoint."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from atom_plugin import machine
from atom_plugin.contract import Limits, Mesh
from atom_plugin.kernels.interface import Backend, refusing_unsupported
from atom_plugin.layers.builder import Builder
from atom_plugin.log import logger
from atom_plugin.models.config import Config
from atom_plugin.models.family import Family
from atom_plugin.models.model import WHOLE, Model, Part
from atom_plugin.models.registry import ARCHITECTURES
from atom_plugin.weights.checkpoint import Checkpoint
from atom_plugin.weights.files import locate
from atom_plugin.weights.formats import read_format
from atom_plugin.weights.implied import ImpliedCheckpoint
from atom_plugin.weights.index import Stored, index_files
from atom_plugin.weights.matrices import Matrices
from atom_plugin.weights.online_choice import OnlineChoice
from atom_plugin.weights.online_config import ONLINE_CONFIG, read_online_config


@dataclass(frozen=True)
class Source:
    fields: Mapping[str, Any]  # of config.json
    index: Mapping[str, Stored] | None  # None in a dry run that has only the config

    @staticmethod
    def at(
        path: str, fields: Mapping[str, Any], revision: str | None = None, cache: str | None = None
    ) -> "Source":
        """`path` is a folder, or a name on the hub, whose weights are downloaded into `cache`."""
        return Source(fields, index_files(locate(path, revision, cache)))


def load_model(
    source: Source,
    dtype: torch.dtype,
    backend: Backend,
    limits: Limits,
    mesh: Mesh,
    fp8_cache: bool = False,
    part: Part = WHOLE,
) -> Model:
    config = Config(source.fields)
    build = new_builder(source, config, dtype, backend, limits, mesh, fp8_cache)
    with refusing_unsupported():
        model = Model(family_of(config)(config, build), part)
    build.checkpoint.finish()
    # A stage does not read the keys of the layers that it lacks.
    if mesh.tp_group.rank == 0 and model.is_first and model.is_last:
        if not part.awaits_mtp:
            build.matrices.online.report()
        if unread := config.unread():
            logger.info("atom: these keys of config.json have no effect: %s", ", ".join(unread))
    machine.release_freed_memory()
    return model


def family_of(config: Config) -> type[Family]:
    return pkgutil.resolve_name(f"{__package__}.{ARCHITECTURES[config['architectures'][0]]}")


def new_builder(
    source: Source,
    config: Config,
    dtype: torch.dtype,
    backend: Backend,
    limits: Limits,
    mesh: Mesh,
    fp8_cache: bool,
) -> Builder:
    weight_format = read_format(config.get("quantization_config"))
    if source.index is None:
        checkpoint: Checkpoint = ImpliedCheckpoint(weight_format, dtype)
    else:
        checkpoint = Checkpoint(source.index, dtype, backend.device)
    online = OnlineChoice(read_online_config(config.get(ONLINE_CONFIG)))
    matrices = Matrices(checkpoint, weight_format, online)
    return Builder(checkpoint, matrices, backend, limits, mesh, fp8_cache)
