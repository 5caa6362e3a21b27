"""The architectures that we have, and how one is loaded. Importing this does not import torch."""

import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from atom_plugin import machine
from atom_plugin.log import logger

if TYPE_CHECKING:
    import torch

    from atom_plugin.contract import Limits, Ranks
    from atom_plugin.kernels.interface import Backend
    from atom_plugin.models.decoder import Decoder
    from atom_plugin.weights.index import Stored

ARCHITECTURES = {
    "LlamaForCausalLM": "llama:Llama",
    "MistralForCausalLM": "mistral:Mistral",
    "Qwen2ForCausalLM": "qwen2:Qwen2",
    "Qwen3ForCausalLM": "qwen3:Qwen3",
    "MixtralForCausalLM": "mixtral:Mixtral",
    "Qwen3MoeForCausalLM": "qwen3_moe:Qwen3Moe",
    "GraniteMoeForCausalLM": "granite_moe:GraniteMoe",
    "Glm4MoeForCausalLM": "glm4_moe:Glm4Moe",
    "GptOssForCausalLM": "gpt_oss:GptOss",
    "DeepseekV2ForCausalLM": "deepseek_v2:DeepseekV2",
    "DeepseekV3ForCausalLM": "deepseek_v3:DeepseekV3",
    "DeepseekV32ForCausalLM": "deepseek_v3:DeepseekV3",
    "GlmMoeDsaForCausalLM": "glm_moe_dsa:GlmMoeDsa",
}


def load_model(
    architecture: str,
    fields: Mapping[str, Any],
    index: Mapping[str, "Stored"],
    dtype: "torch.dtype",
    backend: "Backend",
    limits: "Limits",
    ranks: "Ranks",
    fp8_cache: bool = False,
) -> "Decoder":
    """Build this rank's part of the model that config.json's `fields` describe."""
    from atom_plugin.kernels.interface import refusing_unsupported
    from atom_plugin.layers.builder import Builder
    from atom_plugin.models.config import Config
    from atom_plugin.weights.checkpoint import Checkpoint
    from atom_plugin.weights.formats import read_format
    from atom_plugin.weights.matrices import Matrices

    config = Config(fields)
    checkpoint = Checkpoint(index, dtype, backend.device)
    matrices = Matrices(checkpoint, read_format(config.get("quantization_config")))
    family = pkgutil.resolve_name(f"{__package__}.{ARCHITECTURES[architecture]}")
    with refusing_unsupported():
        model = family(config, Builder(checkpoint, matrices, backend, limits, ranks, fp8_cache))
    checkpoint.finish()
    if ranks.rank == 0 and (unread := config.unread()):
        logger.info("atom: these keys of config.json have no effect: %s", ", ".join(unread))
    machine.release_freed_memory()
    return model
