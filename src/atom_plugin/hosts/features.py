"""The host features that we refuse, in one list. docs/features.md repeats it for operators."""

from collections.abc import Mapping
from enum import Enum

from atom_plugin.errors import AtomError


class Feature(Enum):
    SPECULATION = "speculative decoding for a model that is not ours"
    LORA = "LoRA for a model that is not ours"
    LORA_TARGETS = "choosing the modules that take adapters"
    TENSOR_PARALLEL = "tensor parallelism for a model that is not ours"
    SCALE_OUT = "replicas, stages, nodes and KV transfer for a model that is not ours"
    BATCH_OVERLAP = "overlapping two halves of a batch"
    EXPERT_BALANCING = "balancing, copying or moving experts"
    ALL_TO_ALL = "all-to-all libraries"
    CONTEXT_PARALLEL = "context parallelism"
    EXECUTOR = "Ray and external launchers"
    KV_TRANSFER = "other ways to transfer or offload a cache"
    KV_DTYPE = "that KV dtype: we take auto, the model's dtype, and for our own models fp8"
    KV_LAYOUT = "other KV cache layouts"
    QUANTISATION = "the host's own ways to quantise at load"
    POOLING = "other pooling and embedding models"
    TOKEN_CLASSIFIER = "classifiers that are made from a model's tokens"
    MULTIMODAL = "other multimodal models"
    TOWER_OPTIONS = "a vision tower on its own, and pruning its output"
    ENCODER = "encoders and non-causal attention"
    RECURRENT_STATE = "other models with recurrent state"
    STATE_LAYOUT = "other ways to keep or cache recurrent state"
    LATENT_ATTENTION = "latent and sparse attention in a model that is not ours"
    SOFT_CAPPING = "attention soft-capping"
    ALIBI = "ALiBi"
    SINKS = "attention sinks"
    ATTENTION_VARIANT = "other attention variants"
    SAMPLING_MASKS = "returning sampling masks"
    MODEL_IMPLEMENTATION = "another model implementation"
    DETERMINISTIC_MODE = "the host's deterministic mode"
    LAYER_OUTPUTS = "capturing the outputs of inner layers"
    PROMPT_EMBEDDINGS = "prompt embeddings"
    LOGITS_PROCESSORS = "custom logits processors"
    WATERMARKING = "watermarking"
    SLEEP = "sleep mode"
    WEIGHT_UPDATES = "weight updates"
    WEIGHT_OFFLOAD = "weight offloading"
    LOAD_FORMAT = "load formats other than safetensors"
    DIFFUSION = "diffusion language models"
    MULTIPLEXING = "prefill and decode multiplexing"
    FRONT_END = "SGLang's Rust and multi-process front ends"


def refuse(asked: Mapping[Feature, object]) -> None:
    """Stop if any value is truthy. A string is the flag to drop; True blames the model."""
    found = [
        f"{feature.value} ({f'drop {flag}' if isinstance(flag, str) else 'the model needs it'})"
        for feature, flag in asked.items()
        if flag
    ]
    if found:
        needed = any(flag is True for flag in asked.values())
        fix = "choose a model that docs/features.md lists" if needed else None
        raise AtomError(f"not supported through the plugin: {'; '.join(found)}", fix)
