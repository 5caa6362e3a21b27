"""Builds one rank's speculator, beside its target."""

from collections.abc import Mapping
from typing import Any

from atom_plugin import machine
from atom_plugin.contract import Mesh
from atom_plugin.errors import AtomError
from atom_plugin.log import logger
from atom_plugin.models.heads import eagle_config
from atom_plugin.models.heads.loading import load_eagle, load_mtp, mtp_part
from atom_plugin.models.loading import Source, load_model
from atom_plugin.models.model import Model, Part
from atom_plugin.settings import Settings
from atom_plugin.speculation import costs
from atom_plugin.speculation.config import Method, Speculation
from atom_plugin.speculation.drafter import PREFIX, Drafter
from atom_plugin.speculation.head_drafter import HeadDrafter
from atom_plugin.speculation.model_drafter import ModelDrafter
from atom_plugin.speculation.ngram import NgramDrafter
from atom_plugin.speculation.policy import AdaptivePolicy
from atom_plugin.speculation.speculator import Speculator
from atom_plugin.weights.sharding import check_split


def target_part(asked: Speculation | None, target: Mapping[str, Any]) -> Part:
    if asked and asked.method is Method.EAGLE3:
        return Part(taps=eagle_config.tapped_layers(asked.fields, target))
    return Part(awaits_mtp=asked is not None and asked.method is Method.MTP)


def draft_source(asked: Speculation | None, cache_dir: str | None) -> Source | None:
    if not asked or asked.method is Method.NGRAM:
        return None
    source = Source.at(asked.model, asked.fields, asked.revision, cache_dir)
    if asked.method is Method.MTP:
        mtp_part(source)  # which refuses a checkpoint that has none
    return source


def load_speculator(asked: Speculation, source: Source | None, target: Model) -> Speculator:
    """`source` holds the drafter's weights, if it has any."""
    build = target.build
    try:
        drafter = _load_drafter(asked, source, target)
    except AtomError as error:
        raise AtomError(f"the draft in {asked.model}: {error.cause}", error.fix) from error
    machine.release_freed_memory()
    policy = None
    if build.backend.name == "cpu" and Settings.from_env().adapts_drafts:
        verifying, guessing = costs.measure(target, drafter)
        policy = AdaptivePolicy(verifying, guessing, request_numbers(target))
        if build.tp_group.rank == 0:
            logger.info("atom: drafts adapt to how fast a step runs tokens: %s", verifying)
    return Speculator(asked, drafter, policy)


def request_numbers(target: Model) -> int:
    """SGLang keeps one for padding."""
    return target.build.limits.sequences + 1


def _load_drafter(asked: Speculation, source: Source | None, target: Model) -> Drafter:
    build = target.build
    if source is None:
        return NgramDrafter(asked.ngram_sizes)
    if asked.method is Method.DRAFT_MODEL:
        splits = asked.may_split and _divides(source.fields, build.tp_group.size)
        mesh = Mesh(build.tp_group) if splits else Mesh()
        model = load_model(
            source, build.dtype, build.backend, build.limits, mesh, build.fp8_cache, Part(PREFIX)
        )
        return ModelDrafter(model, build.tp_group)
    load_head = load_mtp if asked.method is Method.MTP else load_eagle
    return HeadDrafter(load_head(source, target), request_numbers(target))


def _divides(fields: Mapping[str, Any], ranks: int) -> bool:
    heads = fields["num_attention_heads"]
    try:
        check_split(heads, fields.get("num_key_value_heads") or heads, ranks)
    except AtomError:
        return False
    return True
