"""A hybrid's recurrent state, in SGLang's pool: one flat slot a layer, which it only copies."""

from collections.abc import Callable
from typing import Any

import torch

from atom_plugin import activation
from atom_plugin.contract import RecurrentCache
from atom_plugin.hosts import hf_config
from atom_plugin.hosts.hand_over import is_ours
from atom_plugin.hosts.kv_memory import LazyZeros
from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.sglang import HOST, seams
from atom_plugin.models import hybrid
from atom_plugin.models.config import Config

_CONFIG = "sglang.srt.configs.qwen3_next:Qwen3NextConfig"
PARSE = Seam(f"{_CONFIG}.__init__", "it drops two keys of a config that transformers 5 has saved")
LAYER_KINDS = Seam(f"{_CONFIG}.layers_block_type", "it goes by an interval, not by layer_types")
SHAPES = Seam(f"{_CONFIG}.mamba2_cache_params", "our slots have another size, and are fp32")
POOL = Seam(
    "sglang.srt.mem_cache.memory_pool:MambaPool.__init__", "it is mapped, not written, at start-up"
)
NO_DRAFT_STATES = Seam(
    "sglang.srt.mem_cache.kv_cache_configurator:_pd_prefill_skips_mamba_spec_state",
    "SGLang would keep a whole state for each draft, and ours wait in the slot",
)
WRAP_ATTENTION = Seam(
    "sglang.srt.model_executor.model_runner_components.attention_backend_setup"
    ":attn_backend_wrapper",
    "it would put SGLang's recurrent kernels around our attention",
    ("runner", "full_attn_backend"),
)


def install() -> None:
    HOST.check([PARSE, LAYER_KINDS, SHAPES, POOL, NO_DRAFT_STATES, WRAP_ATTENTION])
    seams.wrap_unless_handed_over(PARSE, _keep_every_key)
    _replace_property(LAYER_KINDS, _layer_kinds)
    _replace_property(SHAPES, _shapes)
    seams.wrap_unless_handed_over(POOL, _map_lazily)
    seams.wrap_unless_handed_over(NO_DRAFT_STATES, lambda _stock: True)
    seams.wrap_unless_handed_over(WRAP_ATTENTION, _wrap_only_for_host_models)


def cache_of(pool: Any, layer: int) -> RecurrentCache:
    """`pool` is SGLang's pool of requests."""
    state = pool.mamba_pool.mamba2_layer_cache(pool.mamba_map[layer])
    return RecurrentCache(state.temporal.flatten(1))


def _replace_property(seam: Seam, ours: Callable[[Any], Any]) -> None:
    stock = seam.resolve().fget
    seam.replace(property(lambda config: (ours if activation.mode() == "full" else stock)(config)))


def _keep_every_key(parse: Callable[..., None], config: Any, **fields: Any) -> None:
    rope = fields.pop("rope_parameters", None)
    parse(config, **fields | {"rope_scaling": fields.get("rope_scaling") or rope})
    if fields.get("layer_types"):
        config.layer_types = fields["layer_types"]


def _layer_kinds(config: Any) -> list[str]:
    recurrent = hybrid.recurrent_layers(Config(hf_config.fields_of(config)))
    layers = range(config.num_hidden_layers)
    return ["linear_attention" if layer in recurrent else "attention" for layer in layers]


def _shapes(config: Any) -> Any:
    from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateDType, Mamba2StateShape
    from sglang.srt.runtime_context import get_parallel, get_spec

    drafts = (get_spec().speculative_num_draft_tokens or 1) - 1
    size = hybrid.slot_size(
        Config(hf_config.fields_of(config)), get_parallel().attn_tp_size, drafts
    )
    ones = dict.fromkeys(["tp_world_size", "intermediate_size", "n_groups", "num_heads"], 1)
    return Mamba2CacheParams(
        # The whole slot is one head's state, and the convolution's part is empty.
        shape=Mamba2StateShape.create(**ones, head_dim=size, state_size=1, conv_kernel=1),
        layers=config.linear_layer_ids,
        dtype=Mamba2StateDType(conv=torch.float32, temporal=torch.float32),
    )


def _map_lazily(create: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with LazyZeros():
        create(*args, **kwargs)


def _wrap_only_for_host_models(wrap: Callable[[Any, Any], Any], runner: Any, attention: Any) -> Any:
    return attention if is_ours(runner.model_config.hf_config) else wrap(runner, attention)
