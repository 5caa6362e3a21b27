"""Small random checkpoints of each family, at awkward sizes, as transformers saves them."""

import json
import string

import tokenizers
import torch
import transformers

SMALL = {
    "vocab_size": 211,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    **{"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None},
}
_WINDOW = {"sliding_window": 24}
_UPPER_WINDOW = {"use_sliding_window": True, "max_window_layers": 1, **_WINDOW}
_EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
_LATENT = {
    **{"kv_lora_rank": 40, "q_lora_rank": 24, "num_key_value_heads": 6, "num_hidden_layers": 3},
    **{"qk_nope_head_dim": 20, "qk_rope_head_dim": 12, "v_head_dim": 28},
    **{"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2},
    **{"moe_intermediate_size": 37, "first_k_dense_replace": 1, "routed_scaling_factor": 2.5},
}
_SCALED = {"rope_parameters": {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 0.7, **_YARN}}
# With few heads, many keys would tie at a score of zero, and transformers breaks ties at will.
_INDEXER = {"index_topk": 24, "index_n_heads": 32, "index_head_dim": 20}

# By transformers' name for each: our class, and the config fields that bring out its features.
FAMILIES = {
    "llama": ("Llama", {}),
    "mistral": ("Mistral", {"head_dim": 20, **_WINDOW}),
    "qwen2": ("Qwen2", {"tie_word_embeddings": True, **_UPPER_WINDOW}),
    "qwen3": ("Qwen3", {"head_dim": 20, "attention_bias": True, **_UPPER_WINDOW}),
    "mixtral": ("Mixtral", {**_EXPERTS, **_WINDOW}),
    "qwen3_moe": (
        "Qwen3Moe",
        {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
        | {"num_hidden_layers": 3, "mlp_only_layers": [1], "use_sliding_window": True, **_WINDOW},
    ),
    "granitemoe": (
        "GraniteMoe",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.22, "attention_multiplier": 0.1}
        | {"logits_scaling": 1.7, "rms_norm_eps": 0.01, "tie_word_embeddings": True, **_EXPERTS}
        | {"attention_bias": True},
    ),
    "glm4_moe": (
        "Glm4Moe",
        {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
        | {"n_shared_experts": 2, "routed_scaling_factor": 2.5, "moe_intermediate_size": 37}
        | {"head_dim": 20, "use_qk_norm": True, "attention_bias": True, "num_hidden_layers": 3},
    ),
    "gpt_oss": (
        "GptOss",
        {"head_dim": 20, "swiglu_limit": 1.5, "num_hidden_layers": 4, **_EXPERTS, **_WINDOW}
        | {"rope_parameters": {"rope_theta": 150000.0, "truncate": False, **_YARN}},
    ),
    "deepseek_v2": ("DeepseekV2", _LATENT | _SCALED | {"topk_method": "group_limited_greedy"}),
    "deepseek_v3": ("DeepseekV3", _LATENT | _SCALED),
    "deepseek_v32": ("DeepseekV3", _LATENT | _SCALED | _INDEXER),
    "glm_moe_dsa": (
        "GlmMoeDsa",
        _LATENT | _INDEXER | {"num_hidden_layers": 4, "index_topk_freq": 2},
    ),
}


def edit_config(folder, **changes):
    """None takes a key out."""
    path = folder / "config.json"
    fields = json.loads(path.read_text()) | changes
    dropped = {name for name, value in changes.items() if value is None}
    path.write_text(json.dumps({name: fields[name] for name in fields.keys() - dropped}))
    return folder


def save(folder, family, shard_size="1GB", as_published=True, spread=0.15, **fields):
    """Unless `as_published`, tensors keep transformers' own names, with the experts fused."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL | FAMILIES[family][1] | fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        tensor.normal_("norm" in name, spread)  # the defaults leave biases at zero
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=as_published)
    # Letters, so that a host's warm-up prompt has tokens whichever tokenizer class it picks.
    words = [*(f"w{i}" for i in range(config.vocab_size - 52)), *string.ascii_letters]
    vocabulary = {word: i for i, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="w0"
    ).save_pretrained(folder)
    return folder
