"""The architectures that we have, and the family of each. Importing this imports nothing."""

# These have recurrent layers, for which the hosts must set memory aside.
HYBRIDS = {
    "Qwen3NextForCausalLM": "qwen3_next:Qwen3Next",
    "Qwen3_5ForCausalLM": "qwen3_5:Qwen35",
    "Qwen3_5MoeForCausalLM": "qwen3_5_moe:Qwen35Moe",
}
ARCHITECTURES = {
    "LlamaForCausalLM": "llama:Llama",
    "MistralForCausalLM": "mistral:Mistral",
    "Ministral3ForCausalLM": "ministral3:Ministral3",
    "Qwen2ForCausalLM": "qwen2:Qwen2",
    "Qwen3ForCausalLM": "qwen3:Qwen3",
    "GraniteForCausalLM": "granite:Granite",
    "Gemma2ForCausalLM": "gemma2:Gemma2",
    "Gemma3ForCausalLM": "gemma3:Gemma3",
    "Phi3ForCausalLM": "phi3:Phi3",
    "MixtralForCausalLM": "mixtral:Mixtral",
    "Qwen3MoeForCausalLM": "qwen3_moe:Qwen3Moe",
    "GraniteMoeForCausalLM": "granite_moe:GraniteMoe",
    "MiniMaxM2ForCausalLM": "minimax_m2:MiniMaxM2",
    "Glm4MoeForCausalLM": "glm4_moe:Glm4Moe",
    "GptOssForCausalLM": "gpt_oss:GptOss",
    "DeepseekV2ForCausalLM": "deepseek_v2:DeepseekV2",
    "DeepseekV3ForCausalLM": "deepseek_v3:DeepseekV3",
    "DeepseekV32ForCausalLM": "deepseek_v3:DeepseekV3",
    "GlmMoeDsaForCausalLM": "glm_moe_dsa:GlmMoeDsa",
    **HYBRIDS,
}
# These have no head, or one that classifies.
_POOLING = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2")
EMBEDDERS, CLASSIFIERS = (
    {name + suffix: ARCHITECTURES[f"{name}ForCausalLM"] for name in _POOLING}
    for suffix in ("Model", "ForSequenceClassification")
)
POOLED = EMBEDDERS | CLASSIFIERS
ARCHITECTURES |= POOLED

# As vLLM renames the draft heads that we have. It looks them up, but never builds them.
DRAFT_HEADS = (
    "DeepSeekMTPModel",
    "DeepseekV32MTPModel",
    "Glm4MoeMTPModel",
    "Qwen3NextMTP",
    "Qwen3_5MTP",
    "Qwen3_5MoeMTP",
    "LlamaForCausalLMEagle",
    "LlamaForCausalLMEagle3",
    *(
        f"{method}{block}ForCausalLM"
        for method in ("Eagle", "Eagle3")
        for block in ("Llama", "Mistral", "Qwen2", "Qwen3")
    ),
)

# These multimodal architectures are served with the host's vision tower.
WITH_IMAGES = (
    "Mistral3ForConditionalGeneration",
    "KimiK25ForConditionalGeneration",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
)

# A release handed these to the host on a GPU, where every flag of the host's works. So that no such
# command line stops working, they are still handed over where we would refuse it.
ONCE_HANDED_OVER = (
    "Ministral3ForCausalLM",
    "GraniteForCausalLM",
    "Gemma2ForCausalLM",
    "Gemma3ForCausalLM",
    "Phi3ForCausalLM",
    "MiniMaxM2ForCausalLM",
    "Gemma3ForConditionalGeneration",
    *HYBRIDS,
    *POOLED,
    *WITH_IMAGES,
)

# Multimodal architectures whose text model is one of ours, unchanged: by its model_type.
TEXT_PARTS = {
    "Gemma3ForConditionalGeneration": {"gemma3_text": "Gemma3ForCausalLM"},
    "Mistral3ForConditionalGeneration": {
        "mistral": "MistralForCausalLM",
        "ministral3": "Ministral3ForCausalLM",
    },
    "KimiK25ForConditionalGeneration": dict.fromkeys(
        ["kimi_k2", "deepseek_v3"], "DeepseekV3ForCausalLM"
    ),
    "Qwen3_5ForConditionalGeneration": {"qwen3_5_text": "Qwen3_5ForCausalLM"},
    "Qwen3_5MoeForConditionalGeneration": {"qwen3_5_moe_text": "Qwen3_5MoeForCausalLM"},
}
