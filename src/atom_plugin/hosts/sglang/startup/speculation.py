"""SGLang's --speculative-* flags, in our words."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from atom_plugin.contract import LONGEST_DECODE
from atom_plugin.errors import AtomError
from atom_plugin.hosts import quantisation, speculation
from atom_plugin.hosts.flags import NoEffect, log_no_effect, spelt
from atom_plugin.hosts.sglang import NAME, seams
from atom_plugin.hosts.sglang.startup import flags, model_config
from atom_plugin.kernels.selection import on_gpu
from atom_plugin.log import logger
from atom_plugin.models.config_file import read_raw
from atom_plugin.speculation.config import Method, Speculation

_METHODS = {
    "NGRAM": Method.NGRAM,
    "STANDALONE": Method.DRAFT_MODEL,
    "NEXTN": Method.EAGLE,  # or MTP, for both: the checkpoint tells
    "EAGLE": Method.EAGLE,
    "EAGLE3": Method.EAGLE3,
}
_SERVED = """
    algorithm draft_model_path draft_model_revision draft_model_quantization num_steps
    num_draft_tokens ngram_max_trie_depth
"""
_TREES = ("eagle_topk", "ngram_min_bfs_breadth", "ngram_max_bfs_breadth")
_NO_EFFECT = {
    **dict.fromkeys(["attention_mode", "draft_attention_backend"], NoEffect.ATTENTION),
    **dict.fromkeys(["moe_runner_backend", "dsa_topk_backend"], NoEffect.KERNELS),
    "draft_load_format": NoEffect.LOADER,
    **dict.fromkeys(
        [
            "adaptive",
            "use_rejection_sampling",
            "use_block_verification",
            "token_map",
            "draft_kv_cache_dtype",
            "draft_window_size",
            "draft_sink_size",
            "ngram_match_type",
            "ngram_capacity",
        ],
        NoEffect.DRAFTS,
    ),
}
_INCOMPATIBLE = ("enable_return_hidden_states", "return_hidden_states_mode")
_DEFAULT_DRAFTS, _DEFAULT_NGRAM_DRAFTS = 3, 11  # as in SGLang


def install() -> None:
    seams.resolution_hook("handle_speculative_decoding", _unless_resolved)


def check_flags(server_args: Any) -> list[str]:
    """Returns those that have no effect."""
    given = flags.given(server_args)
    options = [name.removeprefix("speculative_") for name in given if "speculative_" in name]
    if (algorithm := server_args.speculative_algorithm) is None:
        if server_args.speculative_draft_model_path:
            fix = "add --speculative-algorithm"
            raise AtomError("--speculative-draft-model-path names no method", fix)
        return []
    if algorithm.upper() not in _METHODS:
        fix = f"choose among {', '.join(_METHODS)}"
        raise AtomError(f"we do not serve speculation by the algorithm {algorithm}", fix)
    for name in options:
        flag, value = spelt(f"speculative_{name}"), getattr(server_args, f"speculative_{name}")
        if name in _TREES and value != 1:
            raise AtomError(f"{flag} {value} drafts a tree, and we verify chains", "set it to 1")
        if name not in (*_SERVED.split(), *_TREES, *_NO_EFFECT):
            raise AtomError(f"we do not serve {flag}", "drop it")
    clashes = [
        spelt(name) for name in (*_INCOMPATIBLE, "enable_multi_layer_eagle") if name in given
    ]
    if server_args.grammar_backend == "outlines":  # which cannot take a draft back
        clashes.append("--grammar-backend outlines")
    if clashes:
        raise AtomError(f"{clashes[0]} cannot be combined with speculation", "drop one of them")
    return [name for name in options if name in _NO_EFFECT]


def resolve(server_args: Any, hf_config: Any) -> None:
    """In place of SGLang's step, which prepares for trees and for its own kernels."""
    for name in check_flags(server_args):
        log_no_effect(spelt(f"speculative_{name}"), _NO_EFFECT[name])
    resolved = seams.RESOLVED.resolve()(server_args)
    if (asked := asked_of(resolved, model_config.fields_of(hf_config))) is None:
        return
    if not resolved.skip_tokenizer_init:
        speculation.require_same_tokens(asked, resolved.tokenizer_path, resolved.revision)
    algorithm = resolved.speculative_algorithm.upper().replace("NEXTN", "EAGLE")
    logger.info("atom: %s drafts a chain of up to %d tokens, no tree", algorithm, asked.max_drafts)
    if resolved.enable_mixed_chunk:
        logger.warning("atom: --enable-mixed-chunk is off with speculation")
    seams.DECLARE.resolve()(
        server_args,
        NAME,
        speculative_algorithm=algorithm,
        speculative_draft_model_path=asked.model or None,
        speculative_draft_model_revision=asked.revision,
        speculative_num_steps=asked.max_drafts,
        speculative_num_draft_tokens=asked.max_drafts + 1,
        speculative_eagle_topk=1,
        speculative_ngram_max_bfs_breadth=1,
        speculative_adaptive=False,
        enable_mixed_chunk=False,
        boundary_reduction="rs+rsv",  # Only SGLang's models read it, and "auto" parses the draft.
    )


def asked_of(resolved: Any, target: Mapping[str, Any]) -> Speculation | None:
    """The same before and after `resolve`."""
    if not resolved.speculative_algorithm:
        return None
    method, path = _METHODS[resolved.speculative_algorithm.upper()], resolved.model_path
    asked = Speculation(method, _max_drafts(resolved, method))
    if method is Method.NGRAM:
        asked = replace(asked, ngram_sizes=range(1, resolved.speculative_ngram_max_trie_depth + 1))
        return speculation.with_config(asked, path, target, None)
    model, revision = (
        resolved.speculative_draft_model_path,
        resolved.speculative_draft_model_revision,
    )
    if method is Method.EAGLE and model in (None, path):
        asked = replace(asked, method=Method.MTP, model=path, revision=resolved.revision)
    elif model is None:
        fix = "add --speculative-draft-model-path"
        raise AtomError(f"{resolved.speculative_algorithm} needs a checkpoint to draft with", fix)
    elif method is Method.EAGLE and "num_nextn_predict_layers" in read_raw(model, revision):
        asked = replace(asked, method=Method.MTP, model=model, revision=revision)
    else:
        asked = replace(asked, model=model, revision=revision)
    return speculation.with_config(asked, path, target, _quantisation(resolved, asked))


def _max_drafts(resolved: Any, method: Method) -> int:
    steps, width = resolved.speculative_num_steps, resolved.speculative_num_draft_tokens
    if method is Method.NGRAM:
        default = (
            min(_DEFAULT_NGRAM_DRAFTS, LONGEST_DECODE - 1) if on_gpu() else _DEFAULT_NGRAM_DRAFTS
        )
        choices = [None if width is None else width - 1, steps, default]
    else:
        choices = [steps, None if width is None else width - 1, _DEFAULT_DRAFTS]
    if (drafts := next(each for each in choices if each is not None)) < 1:
        fix = "set --speculative-num-steps to 1 or more, and --speculative-num-draft-tokens to 2"
        raise AtomError("speculation needs room for a draft", fix)
    return drafts


def _quantisation(resolved: Any, asked: Speculation) -> str | None:
    """SGLang gives the draft the target's --quantization, unless it has its own."""
    chosen = resolved.speculative_draft_model_quantization or resolved.quantization
    if chosen != resolved.quantization:
        return model_config.asked_quantisation(chosen)
    is_stored = read_raw(asked.model, asked.revision).get("quantization_config")
    return chosen if chosen in quantisation.AT_LOAD and not is_stored else None


def _unless_resolved(server_args: Any, stock_step: Callable[[Any], None]) -> None:
    if not server_args.speculative_algorithm:
        stock_step(server_args)
