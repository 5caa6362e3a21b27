"""Small random checkpoints of each family, at awkward sizes, as transformers saves them."""

import copy
import json
import random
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
TOKENS = random.Random(0).choices(range(SMALL["vocab_size"]), k=150)
_WINDOW = {"sliding_window": 24}
_UPPER_WINDOW = {"use_sliding_window": True, "max_window_layers": 1, **_WINDOW}
_EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3}
_GEMMA = {"head_dim": 20, "query_pre_attn_scalar": 14, **_WINDOW}
_MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.22, "logits_scaling": 1.7}
_MULTIPLIERS |= {"attention_multiplier": 0.1, "rms_norm_eps": 0.01, "attention_bias": True}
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

_HYBRID = {
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 24},
    **{"linear_key_head_dim": 20, "linear_value_head_dim": 40, "num_hidden_layers": 4},
    # A head's output can cancel to nearly nothing, whose rounding error its norm would blow up.
    "rms_norm_eps": 1e-3,
    "layer_types": ["full_attention", "linear_attention", "linear_attention", "full_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 3e3, "partial_rotary_factor": 0.5},
}
_AXES = {"mrope_section": [2, 2, 2], "mrope_interleaved": True}
_QWEN_3_5 = _HYBRID | {"rope_parameters": _HYBRID["rope_parameters"] | _AXES}
_GATED_SHARED = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
_GATED_SHARED["shared_expert_intermediate_size"] = 45

# By transformers' name for each: our class, and the config fields that bring out its features.
FAMILIES = {
    "llama": ("Llama", {}),
    "mistral": ("Mistral", {"head_dim": 20, **_WINDOW}),
    "qwen2": ("Qwen2", {"tie_word_embeddings": True, **_UPPER_WINDOW}),
    "qwen3": ("Qwen3", {"head_dim": 20, "attention_bias": True, **_UPPER_WINDOW}),
    "ministral3": (
        "Ministral3",
        {
            "head_dim": 20,
            "rope_parameters": {"rope_theta": 1e4, "llama_4_scaling_beta": 0.3, **_YARN},
        },
    ),
    "granite": ("Granite", {"mlp_bias": True, **_MULTIPLIERS}),
    "gemma2": ("Gemma2", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **_GEMMA}),
    "gemma3_text": (
        "Gemma3",
        {"layer_types": ["sliding_attention", "full_attention"], **_GEMMA}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi3": ("Phi3", _WINDOW),
    "minimax_m2": ("MiniMaxM2", {"head_dim": 20, "rotary_dim": 10, **_EXPERTS}),
    "mixtral": ("Mixtral", {**_EXPERTS, **_WINDOW}),
    "qwen3_moe": (
        "Qwen3Moe",
        {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
        | {"num_hidden_layers": 3, "mlp_only_layers": [1], "use_sliding_window": True, **_WINDOW},
    ),
    "granitemoe": (
        "GraniteMoe",
        {"tie_word_embeddings": True, **_MULTIPLIERS, **_EXPERTS},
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
    "qwen3_next": ("Qwen3Next", _HYBRID | _GATED_SHARED | {"mlp_only_layers": [1]}),
    "qwen3_5_text": ("Qwen35", _QWEN_3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_moe_text": ("Qwen35Moe", _QWEN_3_5 | _GATED_SHARED),
}

HYBRIDS = [family for family, (_, fields) in FAMILIES.items() if "linear_key_head_dim" in fields]


def small_config(family, **fields):
    # transformers keeps, and writes into, the dicts that it is given.
    fields = copy.deepcopy(SMALL | FAMILIES[family][1] | fields)
    return transformers.AutoConfig.for_model(family, **fields)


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
    config = small_config(family, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomise(model, spread)
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=as_published)
    save_tokenizer(folder, config.vocab_size)
    return folder


def randomise(model, spread=0.15):
    """The defaults leave biases at zero, and most recurrent heads with a token's memory."""
    from_zero = model.config.get_text_config().model_type in HYBRIDS
    for name, tensor in model.state_dict().items():
        is_gain = "norm" in name and (not from_zero or "linear_attn" in name or "visual" in name)
        tensor.normal_(is_gain, spread)
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-6, 1, len(tensor)))


def save_tokenizer(folder, vocab_size, special=None):
    """`special` has tokens by their ids."""
    # Letters, so that a host's warm-up prompt has tokens whichever tokenizer class it picks.
    words = [*(f"w{i}" for i in range(vocab_size - 52)), *string.ascii_letters]
    special = special or {}
    vocabulary = {special.get(i, word): i for i, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="w0", extra_special_tokens=list(special.values())
    ).save_pretrained(folder)


def save_multimodal(folder, wrapper, family, as_published=True):
    """A model of that family inside one that also takes images."""
    torch.manual_seed(0)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    vision["model_type"] = "pixtral" if wrapper == "mistral3" else "siglip_vision_model"
    text = small_config(family).to_dict()
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    randomise(model)
    model.save_pretrained(folder, save_original_format=as_published)
    save_tokenizer(folder, SMALL["vocab_size"])
    return model
