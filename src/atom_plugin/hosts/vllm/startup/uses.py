"""What vLLM's flags ask of our model, besides generating text."""

from typing import Any

from atom_plugin.contract import LoraLimits
from atom_plugin.errors import AtomError
from atom_plugin.hosts import uses
from atom_plugin.hosts.features import Feature, refuse
from atom_plugin.hosts.flags import spelt
from atom_plugin.hosts.vllm.startup import parallelism
from atom_plugin.models.config_file import takes_images
from atom_plugin.models.model import Task, Uses
from atom_plugin.models.registry import POOLED

# By the field of LoRAConfig: the flag.
_OTHER_TARGETS = {
    "target_modules": "lora_target_modules",
    "enable_embedding_modules": "enable_lora_embedding_modules",
    "enable_tower_connector_lora": "enable_tower_connector_lora",
    "default_mm_loras": "default_mm_loras",
}


def uses_of(config: Any) -> Uses:
    model, lora = config.model_config, config.lora_config
    return Uses(
        takes_images(model.hf_config),
        {"embed": Task.EMBED, "classify": Task.CLASSIFY}.get(model.convert_type),
        lora and LoraLimits(lora.max_loras, lora.max_lora_rank),
    )


def check(config: Any) -> None:
    model, lora, others = config.model_config, config.lora_config, parallelism.flags_of(config)
    if lora:
        uses.check_lora("--enable-lora", model.hf_config, others)
        asked = [spelt(flag) for name, flag in _OTHER_TARGETS.items() if getattr(lora, name, None)]
        refuse({Feature.LORA_TARGETS: " and ".join(asked)})
    if model.runner_type != "generate":
        given = [spelt(name) for name in ("runner", "convert") if getattr(model, name) != "auto"]
        uses.check_pooling(", ".join(given) or True, model.hf_config, others)
    elif model.architecture in POOLED:
        raise AtomError(f"{model.architecture} has no head to generate with", "drop --runner")
