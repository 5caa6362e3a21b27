"""Registers our model under each architecture. vLLM reads what a model can do off its class."""

import functools
from typing import Any

import torch
from vllm import ModelRegistry

from atom_plugin.hosts.vllm.model import lora, pooling
from atom_plugin.hosts.vllm.model.wrapper import served_fields
from atom_plugin.models import hybrid
from atom_plugin.models.config import Config
from atom_plugin.models.config_file import takes_images
from atom_plugin.models.registry import ARCHITECTURES, CLASSIFIERS, DRAFT_HEADS, HYBRIDS, POOLED


class Hybrid:
    """vLLM sizes its blocks by these, so that one holds a layer's recurrent state."""

    is_hybrid = True

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: Any) -> tuple[tuple[int]]:
        config = Config(served_fields(vllm_config.model_config))
        ranks = vllm_config.parallel_config.tensor_parallel_size
        return ((hybrid.slot_size(config, ranks, vllm_config.num_speculative_tokens),),)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: Any) -> tuple[torch.dtype]:
        return (torch.float32,)

    @classmethod
    def get_mamba_state_copy_funcs(cls, mamba_types: Any) -> dict[Any, tuple]:
        from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec

        return dict.fromkeys(mamba_types, (get_temporal_copy_spec,))


def register(model_class: type) -> None:
    for architecture in (*ARCHITECTURES.keys() - POOLED.keys(), *DRAFT_HEADS):
        ModelRegistry.register_model(architecture, _for_text(model_class, architecture in HYBRIDS))
    for architecture in POOLED:
        ModelRegistry.register_model(
            architecture, pooling.pooled(model_class, architecture in CLASSIFIERS)
        )


def prepare_worker(vllm_config: Any) -> None:
    """Each of these imports much, so only what the flags need is put in."""
    register_with_tower(vllm_config.model_config.hf_config)
    if vllm_config.lora_config:
        lora.install()
    if vllm_config.model_config.runner_type == "pooling":
        pooling.install()


def register_with_tower(hf_config: Any) -> None:
    """If the model takes images. Only then is vLLM's own imported, which takes seconds."""
    if not takes_images(hf_config):
        return
    from atom_plugin.hosts.vllm.model.images import with_tower

    architecture, (text,) = hf_config.architectures[0], hf_config.text_config.architectures
    text_class = ModelRegistry.models[text].load_model_cls()
    ModelRegistry.register_model(architecture, with_tower(text_class, architecture))


@functools.cache
def _for_text(model_class: type, is_hybrid: bool) -> type:
    return type(model_class.__name__, (Hybrid, model_class), {}) if is_hybrid else model_class
