"""Shows SGLang a model of ours as the operator meant it, less what SGLang has kernels for."""

import copy
import json
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.choices import add_quantization_method_choices

from atom_plugin.hosts import hand_over, hf_config, images, quantisation
from atom_plugin.hosts.hand_over import is_our_hybrid, is_ours
from atom_plugin.hosts.sglang import NAME, seams
from atom_plugin.hosts.sglang.startup import hybrids
from atom_plugin.models.config_file import TAKES_IMAGES, architecture_of, served_text
from atom_plugin.models.config_values import check_values


def fields_of(config: Any) -> dict[str, Any]:
    return {
        **hf_config.fields_of(config),
        "index_topk": getattr(served_text(config), "atom_index_topk", None),
    }


def asked_quantisation(flag: str | None) -> str | None:
    return None if flag == "unquant" else flag


def pass_on(server_args: Any, field: str, value: object) -> None:
    """Each process reads the config afresh, and of the flags only the overrides reach it there."""
    overrides = json.loads(seams.RESOLVED.resolve()(server_args).json_model_override_args)
    overrides[field] = value
    seams.DECLARE.resolve()(server_args, NAME, json_model_override_args=json.dumps(overrides))


def install() -> None:
    add_quantization_method_choices(list(quantisation.AT_LOAD))
    seams.wrap_unless_handed_over(seams.PARSE_CONFIG, _parse)
    seams.wrap_unless_handed_over(seams.CHOOSE_DTYPE, _choose_dtype)
    seams.wrap_unless_handed_over(seams.READ_CONFIG, _claim)
    for seam in (seams.CHECK_QUANTISATION, seams.PAD_CONFIG):
        seams.wrap_unless_handed_over(seam, _only_for_host_models)
    seams.wrap_unless_handed_over(seams.NAME_QUANTISATION, lambda _stock, _config: None)
    seams.resolution_hook("handle_model_specific_adjustments", _adjust_only_host_models)


def _parse(stock_step: Callable[..., Any], model: str, **options: Any) -> Any:
    overrides = options["model_override_args"] = dict(options.get("model_override_args") or {})
    online = overrides.pop(quantisation.ONLINE_FIELD, None)
    with_tower = overrides.pop(TAKES_IMAGES, False)
    whole = config = copy.deepcopy(stock_step(model, **options))  # which SGLang caches
    outer = architecture_of(vars(config) | {"model_type": config.model_type})
    if (text := hand_over.served_part(config, is_enough=True)) is not config:
        config, text.atom_text_part_of = text, outer
    if is_ours(config):
        if overrides:
            hf_config.apply_overrides(config, overrides, model, options.get("revision"))
        check_values(config.to_dict())
    if online:
        setattr(config, quantisation.ONLINE_FIELD, online)
    config.atom_source = [model, options.get("revision")]
    return images.around(whole, config) if with_tower else config


def _choose_dtype(stock_step: Callable[..., Any], config: Any, dtype: Any) -> Any:
    if dtype == "auto" and hasattr(config, "atom_source"):
        hf_config.fill_in_dtype(config, *config.atom_source)
    return stock_step(config, dtype)


def _claim(stock_step: Callable[[Any], None], model_config: Any) -> None:
    config, asked = served_text(model_config.hf_config), asked_quantisation(
        model_config.quantization
    )
    model_config.quantization = hand_over.claim_quantisation(config, asked)
    # SGLang's pool for sparse attention has the layout of its own indexer.
    if is_ours(model_config.hf_config) and getattr(config, "index_topk", None) is not None:
        config.atom_index_topk = config.index_topk
        vars(config)["index_topk"] = None  # past the config's own validation
    stock_step(model_config)


def _adjust_only_host_models(server_args: Any, stock_step: Callable[[Any], None]) -> None:
    """SGLang's step fits the flags to its own models' kernels, and would refuse our attention."""
    config = seams.MODEL_CONFIG.resolve()(server_args).hf_config
    if is_our_hybrid(config):
        hybrids.set_defaults(server_args)
    elif is_ours(config):
        seams.DECLARE.resolve()(server_args, NAME, uses_mamba_radix_cache=False)
    else:
        stock_step(server_args)


def _only_for_host_models(stock_step: Callable[..., Any], model_config: Any, *args: Any) -> Any:
    return model_config if is_ours(model_config.hf_config) else stock_step(model_config, *args)
