"""The values that each key of a config may hold. transformers checks few, and no override."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from atom_plugin.errors import ConfigError


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_positive(value: Any) -> bool:
    return _is_number(value) and value > 0


_OBJECTS = (
    "rope_scaling",
    "rope_parameters",
    "full_attention",
    "sliding_attention",
    "llama_4_scaling",
)
# What is expected, its test, and the keys.
_KINDS: tuple[tuple[str, Callable[[Any], bool], str], ...] = (
    (
        "a positive whole number",
        lambda value: type(value) is int and value > 0,
        """vocab_size hidden_size moe_intermediate_size num_hidden_layers
        num_attention_heads num_key_value_heads head_dim max_position_embeddings kv_lora_rank
        qk_rope_head_dim v_head_dim index_topk index_n_heads index_head_dim num_experts_per_tok
        experts_per_token decoder_sparse_step n_group topk_group rotary_dim full_attention_interval
        linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim
        linear_conv_kernel_dim""",
    ),
    (
        "a whole number, zero or more",
        lambda value: type(value) is int and value >= 0,
        """num_experts num_local_experts n_routed_experts n_shared_experts first_k_dense_replace
        max_window_layers num_nextn_predict_layers num_mtp_layers q_lora_rank qk_nope_head_dim
        num_mtp_modules index_topk_freq index_skip_topk_offset intermediate_size
        shared_expert_intermediate_size mtp_num_hidden_layers""",
    ),
    ("a whole number", lambda value: type(value) is int, "sliding_window"),
    ("a number above 1", lambda value: _is_number(value) and value > 1, "rope_theta"),
    (
        "a positive number",
        _is_positive,
        """factor attention_factor low_freq_factor high_freq_factor beta_fast beta_slow
        original_max_position_embeddings partial_rotary_factor routed_scaling_factor
        embedding_multiplier residual_multiplier attention_multiplier logits_scaling
        swiglu_limit swiglu_alpha query_pre_attn_scalar attn_logit_softcapping
        final_logit_softcapping""",
    ),
    (
        "a number, zero or more",
        lambda value: _is_number(value) and value >= 0,
        "rms_norm_eps mscale mscale_all_dim llama_4_scaling_beta beta",
    ),
    (
        "a list of positive numbers",
        lambda value: isinstance(value, list | tuple) and all(map(_is_positive, value)),
        "short_factor long_factor",
    ),
    (
        "a list of three whole numbers",
        lambda value: isinstance(value, list | tuple) and list(map(type, value)) == [int] * 3,
        "mrope_section",
    ),
    (
        "a list",
        lambda value: isinstance(value, list | tuple),
        "architectures layer_types mlp_layer_types mlp_only_layers indexer_types",
    ),
    (
        "true or false",
        lambda value: value in (True, False),
        """tie_word_embeddings attention_bias qkv_bias mlp_bias norm_topk_prob use_qk_norm
        use_sliding_window rope_interleave indexer_rope_interleave use_index_cache truncate""",
    ),
    ("an object", lambda value: isinstance(value, Mapping), " ".join(_OBJECTS)),
)


def check_values(fields: Mapping[str, Any]) -> None:
    for expected, fits, names in _KINDS:
        for name in names.split():
            if (value := fields.get(name)) is not None and not fits(value):
                raise ConfigError(f"config.json: {name}={value!r} is not {expected}")
    for name in _OBJECTS:
        if fields.get(name):
            check_values(fields[name])
