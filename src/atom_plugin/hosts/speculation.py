"""Checks a request for speculation against its target, before any weights are loaded."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from atom_plugin.contract import LONGEST_DECODE
from atom_plugin.errors import AtomError
from atom_plugin.hosts import online_quantisation, quantisation
from atom_plugin.kernels.selection import on_gpu
from atom_plugin.models.config_file import architecture_of, read_fields, read_raw
from atom_plugin.models.heads import eagle_config
from atom_plugin.models.heads.loading import require_mtp
from atom_plugin.models.registry import ARCHITECTURES, HYBRIDS
from atom_plugin.speculation.config import Method, Speculation
from atom_plugin.weights.integers import INTEGER_FORMATS
from atom_plugin.weights.online_config import ONLINE_CONFIG

_SHARED_TOKENS = 0.99  # Fine-tunes rename a few special ones.


def with_config(
    asked: Speculation, target_path: str, target: Mapping[str, Any], quantise: str | None
) -> Speculation:
    """Adds the drafter's config. `quantise` is like --quantization, for the drafter alone."""
    if on_gpu() and asked.max_drafts >= LONGEST_DECODE:
        most = LONGEST_DECODE - 1
        raise AtomError(f"a GPU verifies at most {most} drafts a step", f"ask for {most} or fewer")
    if asked.method is Method.NGRAM:
        return asked
    try:
        fields = _quantised(_fields(asked, target_path, target), quantise)
    except AtomError as error:
        raise AtomError(f"the draft in {asked.model}: {error.cause}", error.fix) from error
    return replace(asked, fields=fields)


def require_same_tokens(asked: Speculation, tokenizer: str, revision: str | None) -> None:
    """Two vocabularies of one size may still number their tokens differently."""
    if asked.method is not Method.DRAFT_MODEL:
        return
    own, targets = _token_ids(asked.model, asked.revision), _token_ids(tokenizer, revision)
    if own and targets and len(own & targets) < _SHARED_TOKENS * len(targets):
        raise AtomError(
            f"the draft in {asked.model} has another vocabulary: its tokenizer shares"
            f" {len(own & targets)} of the target's {len(targets)} tokens",
            "choose a draft from the target's own family",
        )


def _fields(asked: Speculation, target_path: str, target: Mapping[str, Any]) -> dict[str, Any]:
    if asked.method is Method.MTP:
        require_mtp(target)
        if asked.model == target_path:
            return dict(target)
        stored = read_raw(asked.model, asked.revision).get("quantization_config")
        return {**target, "quantization_config": stored}
    raw = read_raw(asked.model, asked.revision)
    if asked.method is not Method.DRAFT_MODEL:
        fields = eagle_config.head_fields(raw, target)
        if asked.method is Method.EAGLE3:
            eagle_config.tapped_layers(fields, target)
        return fields
    if "draft_vocab_size" in raw or "eagle" in architecture_of(raw).lower():
        raise AtomError("it is a head, not a whole model", "name the method: EAGLE or EAGLE-3")
    fields = read_fields(asked.model, asked.revision)
    if (architecture := architecture_of(fields)) not in ARCHITECTURES:
        raise AtomError(f"we have no {architecture}", "choose one that docs/features.md lists")
    if architecture in HYBRIDS:  # A draft model catches up from whatever KV it still has.
        raise AtomError("a draft model cannot have recurrent layers", "choose MTP or n-grams")
    if fields["vocab_size"] != target["vocab_size"]:
        raise AtomError(
            f"it has another vocabulary, of {fields['vocab_size']} tokens where the target has"
            f" {target['vocab_size']}",
            "choose a draft from the target's own family",
        )
    return fields


def _quantised(fields: dict[str, Any], quantise: str | None) -> dict[str, Any]:
    stored = fields.get("quantization_config")
    if obstacle := quantisation.obstacle(stored, quantise):
        raise obstacle
    if quantise in INTEGER_FORMATS:
        return fields | {"quantization_config": {"quant_method": quantise}}
    if online := online_quantisation.requested(quantise, fields.get(ONLINE_CONFIG)):
        return fields | {ONLINE_CONFIG: online}
    return fields


def _token_ids(model: str, revision: str | None) -> set[tuple[str, int]]:
    from tokenizers import Tokenizer
    from transformers.utils import cached_file

    path = cached_file(
        model, "tokenizer.json", revision=revision, _raise_exceptions_for_missing_entries=False
    )
    return set(Tokenizer.from_file(path).get_vocab().items()) if path else set()
