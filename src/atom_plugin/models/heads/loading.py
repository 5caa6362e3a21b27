"""Builds one rank's draft head, beside its target."""

import re
from collections.abc import Mapping
from typing import Any

from atom_plugin.errors import AtomError, CheckpointError
from atom_plugin.kernels.interface import refusing_unsupported
from atom_plugin.layers.builder import Builder
from atom_plugin.models.config import Config
from atom_plugin.models.grouped_moe import GroupedMoe
from atom_plugin.models.heads import mtp
from atom_plugin.models.heads.eagle import Eagle3Head, EagleHead
from atom_plugin.models.heads.head import Head
from atom_plugin.models.llama import Llama
from atom_plugin.models.loading import Source, family_of, new_builder
from atom_plugin.models.model import Model
from atom_plugin.models.qwen3_5 import Qwen35
from atom_plugin.weights.checkpoint import text_name

_MTP_TENSOR = re.compile(r"model\.layers\.(\d+)\.enorm\.weight")
_LATER_LAYER = re.compile(r"mtp\.layers\.[1-9]")
_NO_MTP = "choose a checkpoint that kept its MTP layer, or another method of speculation"


def require_mtp(fields: Mapping[str, Any]) -> None:
    config = Config(fields)
    if not issubclass(family_of(config), GroupedMoe | Qwen35):
        raise AtomError(f"we have no MTP layer for {config['architectures'][0]}", _NO_MTP)


def mtp_part(source: Source) -> tuple[mtp.Layout, Source]:
    """Where the first MTP layer is, and its tensors alone."""
    layout = mtp.QWEN if issubclass(family_of(Config(source.fields)), Qwen35) else _extra(source)
    fields = {**source.fields, **layout.fields}
    if source.index is None:
        return layout, Source(fields, None)
    own = {
        name: stored
        for name, stored in source.index.items()
        if text_name(name).startswith(f"{layout.prefix}.") and not _LATER_LAYER.match(name)
    }
    if not own:
        raise CheckpointError("the checkpoint has no MTP layer", _NO_MTP)
    return layout, Source(fields, own)


def _extra(source: Source) -> mtp.Layout:
    if source.index is None and not source.fields.get("num_nextn_predict_layers"):
        raise CheckpointError("its config.json declares no MTP layer", _NO_MTP)
    layers = [int(found[1]) for found in map(_MTP_TENSOR.fullmatch, source.index or ()) if found]
    if source.index is not None and not layers:
        raise CheckpointError("the checkpoint has no MTP layer", _NO_MTP)
    return mtp.after_last_layer(min(layers, default=source.fields["num_hidden_layers"]))


def load_mtp(source: Source, target: Model) -> Head:
    layout, source = mtp_part(source)
    config = Config(source.fields)
    build = _builder(source, config, target)
    with refusing_unsupported():
        head = mtp.MtpHead(family_of(config)(config, build), target, layout)
    build.checkpoint.finish()
    target.build.matrices.online.include(build.matrices.online)
    if build.tp_group.rank == 0:
        target.build.matrices.online.report()
    return head


def load_eagle(source: Source, target: Model) -> Head:
    """EAGLE-3, if the target has taps. The fields are `eagle_config.head_fields`."""
    config = Config(source.fields)
    build = _builder(source, config, target)
    with refusing_unsupported():
        head = (Eagle3Head if target.taps else EagleHead)(Llama(config, build), target)
    build.checkpoint.finish()
    return head


def _builder(source: Source, config: Config, target: Model) -> Builder:
    like = target.build
    build = new_builder(
        source, config, like.dtype, like.backend, like.limits, like.mesh, like.fp8_cache
    )
    build.share_buffers(like)
    return build
