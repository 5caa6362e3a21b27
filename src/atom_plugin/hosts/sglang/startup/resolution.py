"""Steps in as SGLang resolves its flags: to claim the model, or to hand it over."""

import functools
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

from atom_plugin import activation
from atom_plugin.errors import AtomError
from atom_plugin.hosts import hand_over, images, online_quantisation, quantisation, report, stopping
from atom_plugin.hosts.sglang import NAME, seams
from atom_plugin.hosts.sglang.startup import (
    flags,
    model_config,
    parallelism,
    refusals,
    speculation,
    uses,
)
from atom_plugin.kernels.selection import on_gpu
from atom_plugin.models.config_file import TAKES_IMAGES
from atom_plugin.models.registry import ARCHITECTURES, WITH_IMAGES
from atom_plugin.settings import Settings
from atom_plugin.weights.tokenizer_files import check_tokenizer

_STOCK_TRANSFER_SECONDS = 300


def install(text_class: type, image_class: type) -> None:
    models = dict.fromkeys(ARCHITECTURES, text_class) | dict.fromkeys(WITH_IMAGES, image_class)
    seams.MODELS.resolve().update(models)
    register_resolution_hook("handle_missing_default_values")(functools.partial(_resolve, models))
    seams.wrap_unless_handed_over(seams.LAUNCH, _lower_context_in_front_end)


def _resolve(models: dict[str, type], server_args: Any, stock_step: Callable[[Any], None]) -> None:
    """The first step at which the model can be read."""
    stopping.forget_refusal()
    if activation.has_stepped_back():
        activation.step_forward()
        seams.MODELS.resolve().update(models)
    asked = model_config.asked_quantisation(server_args.quantization)
    online = online_quantisation.requested(asked, flags.extras(server_args).online_config)
    if online:
        model_config.pass_on(server_args, quantisation.ONLINE_FIELD, online)
    if not on_gpu():
        _set_cpu_defaults(server_args)
    stock_step(server_args)
    resolved, whole = seams.RESOLVED.resolve()(server_args), _stock_config(server_args)
    with_tower = not resolved.language_model_only and images.can_serve(
        whole.to_dict(), resolved.model_path, resolved.revision, _towers_lack(whole)
    )
    if on_gpu():
        if _hands_over(server_args, whole, with_tower, quantises=bool(online)):
            for architecture in models:  # SGLang loads its own when it finds none.
                del seams.MODELS.resolve()[architecture]
            return
        _set_gpu_defaults(server_args)
    if with_tower:
        model_config.pass_on(server_args, TAKES_IMAGES, True)
    _set_variables()
    uses.set_defaults(server_args, whole)
    refusals.check_flags(server_args)
    served = seams.MODEL_CONFIG.resolve()(server_args)
    if online:
        hand_over.require_ours_to_quantise(served.hf_config, asked)
    refusals.check_model(server_args, served)
    ours = hand_over.is_ours(served.hf_config)
    flags.review(server_args, ours)
    speculation.resolve(server_args, served.hf_config)
    parallelism.set_defaults(server_args, served.hf_config)
    tokenizer = seams.RESOLVED.resolve()(server_args).tokenizer_path
    if outer := getattr(served.hf_config, "atom_text_part_of", None):
        report.warn_of_text_part(outer)
        seams.DECLARE.resolve()(server_args, NAME, language_model_only=False)  # That is done.
    if not ours:
        report.warn_of_fallback(served.hf_config.architectures[0])
    elif not server_args.skip_tokenizer_init and Path(tokenizer).is_dir():
        check_tokenizer(tokenizer)


def _stock_config(server_args: Any) -> Any:
    """Reads the config apart from SGLang, which would keep what our hooks had made of it."""
    resolved = seams.RESOLVED.resolve()(server_args)
    return seams.STOCK_PARSE_CONFIG.resolve()(
        resolved.model_path,
        trust_remote_code=resolved.trust_remote_code,
        revision=resolved.revision,
        model_override_args=json.loads(resolved.json_model_override_args),
        model_config_parser=resolved.model_config_parser,
    )


def _towers_lack(config: Any) -> str | None:
    tower: Any = getattr(config, "vision_config", None)
    if getattr(tower, "model_type", "") == "pixtral" and tower.hidden_act != "silu":
        return f"SGLang's tower would take its hidden_act, {tower.hidden_act}, for silu"
    return None


def _hands_over(server_args: Any, config: Any, with_tower: bool, quantises: bool) -> bool:
    resolved = seams.RESOLVED.resolve()(server_args)
    asked = model_config.asked_quantisation(resolved.quantization)
    may_hand_over = hand_over.instead_of_refusing(config)
    config = hand_over.served_part(config, resolved.language_model_only or with_tower)
    refused = _refusal_of(server_args, config) if may_hand_over else None
    if quantises:
        hand_over.require_ours_to_quantise(config, asked)
        return False
    return hand_over.if_needed(config, asked, refusals.unschedulable(resolved), refused)


def _refusal_of(server_args: Any, config: Any) -> str | None:
    try:
        refusals.check_flags(server_args)
        flags.TABLE.refuse_unknown(flags.given(server_args))
        if hand_over.is_ours(config):
            refusals.check_for_config(server_args, config)
            speculation.check_flags(server_args)
            speculation.asked_of(seams.RESOLVED.resolve()(server_args), config.to_dict())
    except AtomError as refusal:
        return refusal.cause
    return None


def _set_cpu_defaults(server_args: Any) -> None:
    if server_args.device not in (None, "cpu"):
        raise AtomError("we are serving on the CPU", f"drop --device {server_args.device}")
    seams.DECLARE.resolve()(server_args, NAME, device="cpu")


def _set_gpu_defaults(server_args: Any) -> None:
    if server_args.device not in (None, "cuda"):
        fix = f"drop --device {server_args.device}. ATOM_BACKEND=cpu serves on the CPU"
        raise AtomError("we are serving on the GPU", fix)
    seams.DECLARE.resolve()(server_args, NAME, disable_prefill_cuda_graph=True)
    # The first would freeze our planning in a graph, and the second reshapes the KV pool.
    os.environ["SGLANG_ENABLE_METADATA_GLUE_GRAPH"] = "0"
    os.environ["SGLANG_AITER_KV_CACHE_LAYOUT"] = "nhd"


def _set_variables() -> None:
    # Prompt logprobs: through log_softmax, and in pieces small enough to stay near the cache.
    os.environ["SGLANG_ENABLE_FAST_INPUT_LOGPROBS"] = "0"
    os.environ.setdefault("SGLANG_LOGPROB_CHUNK_SIZE", "256")
    # A request waits no longer for the other server than for a stalled engine.
    for wait in ("BOOTSTRAP", "WAITING"):
        seconds = min(math.ceil(Settings.from_env().stall_timeout), _STOCK_TRANSFER_SECONDS)
        os.environ.setdefault(f"SGLANG_DISAGGREGATION_{wait}_TIMEOUT", str(seconds))


def _lower_context_in_front_end(launch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Otherwise /v1/models promises more than fits, and SGLang 0.5 cuts such answers short."""
    launched = launch(*args, **kwargs)
    front_end, _templates, _ports, schedulers, *_ = launched
    if front_end is None:  # Only the first node has one.
        return launched
    fits = schedulers.scheduler_infos[0]["max_total_num_tokens"]
    front_end.model_config.context_len = min(front_end.model_config.context_len, fits)
    if seams.BEFORE_1_0:
        front_end.context_len = front_end.model_config.context_len
    return launched
