"""vLLM's --speculative-config, in our words."""

import dataclasses
from typing import Any

from atom_plugin.errors import AtomError
from atom_plugin.hosts import speculation
from atom_plugin.hosts.flags import NoEffect, log_no_effect
from atom_plugin.hosts.hand_over import is_our_hybrid
from atom_plugin.hosts.hf_config import fields_of
from atom_plugin.log import logger
from atom_plugin.models.config_file import served_text
from atom_plugin.speculation.config import Method, Speculation

_FLAG = "--speculative-config"
_SERVED = """
    method model subfolder revision code_revision num_speculative_tokens max_model_len quantization
    prompt_lookup_min prompt_lookup_max draft_tensor_parallel_size
    num_speculative_tokens_per_batch_size target_model_config target_parallel_config
"""
_NO_EFFECT = {
    "enforce_eager": NoEffect.COMPILER,
    "attention_backend": NoEffect.ATTENTION,
    "moe_backend": NoEffect.KERNELS,
    "use_local_argmax_reduction": NoEffect.KERNELS,
    "draft_load_config": NoEffect.LOADER,
    **dict.fromkeys(
        [
            "kv_cache_dtype",
            "draft_sample_method",
            "draft_lm_head_quantization",
            "index_share_for_mtp_iteration",
            "draft_enable_eplb",
            "parallel_drafting",
        ],
        NoEffect.DRAFTS,
    ),
}
_HARMLESS = {"rejection_sample_method": "standard", "draft_decode_context_parallel_size": 1}


def asked_of(config: Any) -> Speculation | None:
    """`config` is a VllmConfig."""
    if not (spec := config.speculative_config):
        return None
    asked = Speculation(_method(spec.custom_method or spec.method), spec.num_speculative_tokens)
    if asked.method is Method.NGRAM:
        sizes = range(spec.prompt_lookup_min, spec.prompt_lookup_max + 1)
        asked = dataclasses.replace(asked, ngram_sizes=sizes)
    else:
        target = config.model_config
        revision = spec.revision or (target.revision if spec.model == target.model else None)
        may_split = spec.draft_tensor_parallel_size > 1
        asked = dataclasses.replace(asked, model=spec.model, revision=revision, may_split=may_split)
    fields = fields_of(config.model_config.hf_config)
    return speculation.with_config(asked, config.model_config.model, fields, spec.quantization)


def check_options(given: dict[str, Any]) -> None:
    """Before vLLM reads the draft's config. `given` is the flag's JSON."""
    if (method := given.get("method")) and "mtp" not in str(method):
        _method(method)
    for spelling, value in given.items():
        name = spelling.replace("-", "_")
        if name in _SERVED.split() or value in (None, _HARMLESS.get(name, False)):
            continue
        if name not in _NO_EFFECT:
            raise AtomError(f"we do not serve {_FLAG}'s {name}={value!r}", "drop it")
        log_no_effect(f"{_FLAG}'s {name}", _NO_EFFECT[name])


def check_mtp(given: dict[str, Any], target_config: Any) -> None:
    """vLLM would divide by the number of MTP layers."""
    is_own_layer = "mtp" in str(given.get("method")) and not given.get("model")
    if is_own_layer and getattr(served_text(target_config), "num_nextn_predict_layers", None) == 0:
        raise AtomError("config.json declares no MTP layer", f"choose another method in {_FLAG}")


def check(config: Any) -> None:
    if (asked := asked_of(config)) is None:
        return
    model = config.model_config
    if not model.skip_tokenizer_init:
        speculation.require_same_tokens(asked, model.tokenizer, model.tokenizer_revision)
    for flag in ("return_sampling_mask", "enable_trace_replay"):
        if getattr(model, flag):
            name = flag.replace("_", "-")
            raise AtomError(f"--{name} cannot be combined with {_FLAG}", "drop one of them")


def turn_off_prefix_caching(args: Any, hf_config: Any) -> None:
    """Of a hybrid. vLLM would cache a state for a block's end that rejected drafts ran past."""
    if not (args.speculative_config and is_our_hybrid(hf_config)):
        return
    if args.enable_prefix_caching:
        cause = f"with recurrent state, --enable-prefix-caching cannot be combined with {_FLAG}"
        raise AtomError(cause, "drop one of them")
    if args.enable_prefix_caching is None:
        args.enable_prefix_caching = False
        logger.info("atom: with speculation and recurrent state, prefix caching is off")


def default_to_sync(config: Any) -> None:
    """On a CPU. An async step reserves the most drafts for every request, and has no spare core."""
    if config.speculative_config and config.scheduler_config.async_scheduling is None:
        config.scheduler_config.async_scheduling = False
        logger.info("atom: with speculation on a CPU, async scheduling is off unless asked for")


def _method(name: str) -> Method:
    name = {"ngram_gpu": "ngram", "[ngram]": "ngram"}.get(name, name)
    if name not in set(Method):
        fix = f"choose among {', '.join(Method)}"
        raise AtomError(f"we do not serve speculation by the method {name!r}", fix)
    return Method(name)
