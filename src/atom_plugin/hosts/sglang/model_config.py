"""Shows SGLang a model of ours without the parts that it would want its own kernels for."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.choices import add_quantization_method_choices
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

from atom_plugin.hosts import quantisation
from atom_plugin.hosts.sglang import seams
from atom_plugin.hosts.sglang.platform import NAME
from atom_plugin.models.registry import ARCHITECTURES
from atom_plugin.weights.formats import INT8_AT_LOAD


def is_ours(model_config: Any) -> bool:
    return model_config.hf_config.architectures[0] in ARCHITECTURES


def fields_of(hf_config: Any) -> dict[str, Any]:
    top = getattr(hf_config, "atom_index_topk", None)
    return {**quantisation.fields_of(hf_config), "index_topk": top}


def install() -> None:
    add_quantization_method_choices([INT8_AT_LOAD])
    seams.wrap(seams.READ_CONFIG, _claim)
    for seam in (seams.CHECK_QUANTISATION, seams.PAD_CONFIG):
        seams.wrap(seam, _only_for_host_models)
    register_resolution_hook("handle_model_specific_adjustments")(_adjust_only_host_models)


def _claim(stock_step: Callable[[Any], None], model_config: Any) -> None:
    config = model_config.hf_config
    asked = None if model_config.quantization == "unquant" else model_config.quantization
    model_config.quantization = quantisation.claim(config, asked)
    # SGLang's pool for sparse attention has the layout of its own indexer.
    if is_ours(model_config) and getattr(config, "index_topk", None) is not None:
        config.atom_index_topk = config.index_topk
        vars(config)["index_topk"] = None  # past the config's own validation
    stock_step(model_config)


def _adjust_only_host_models(server_args: Any, stock_step: Callable[[Any], None]) -> None:
    """SGLang's step fits the flags to its own models' kernels, and would refuse our attention."""
    if is_ours(seams.MODEL_CONFIG.resolve()(server_args)):
        seams.DECLARE.resolve()(server_args, NAME, uses_mamba_radix_cache=False)
    else:
        stock_step(server_args)


def _only_for_host_models(stock_step: Callable[..., Any], model_config: Any, *args: Any) -> Any:
    return model_config if is_ours(model_config) else stock_step(model_config, *args)
