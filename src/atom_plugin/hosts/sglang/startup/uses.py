"""What SGLang's flags ask of our model, besides generating text."""

import json
from typing import Any

from atom_plugin.contract import LoraLimits
from atom_plugin.errors import AtomError
from atom_plugin.hosts import adapters, uses
from atom_plugin.hosts.flags import NoEffect, log_no_effect
from atom_plugin.hosts.sglang import NAME, seams
from atom_plugin.hosts.sglang.startup import parallelism
from atom_plugin.models.model import Task, Uses
from atom_plugin.models.registry import CLASSIFIERS, POOLED
from atom_plugin.weights.hub import folder_with

_SERVED_MODULES = ("Transformer", "Pooling", "Normalize")


def uses_of(lora: Any, served: Any, takes_images: bool = False) -> Uses:
    """`lora` has the flags for it, with their paths parsed, and `served` is a ModelConfig."""
    embeds = not served.is_generation and served.hf_config.architectures[0] not in CLASSIFIERS
    limits = None
    if lora.enable_lora:
        slots = lora.max_loras_per_batch if seams.BEFORE_1_0 else lora.max_device_loras
        ranks = (adapters.read(key_of(ref)).rank for ref in lora.lora_paths)
        limits = LoraLimits(slots, lora.max_lora_rank or max(ranks))
    return Uses(takes_images, Task.EMBED if embeds else None, limits)


def key_of(ref: Any) -> adapters.AdapterKey:
    return adapters.AdapterKey(ref.lora_id, ref.lora_name, ref.lora_path)


def set_defaults(server_args: Any, hf_config: Any) -> None:
    """Before SGLang describes the model, since it knows only some of those that pool."""
    if (hf_config.architectures or [""])[0] in POOLED:
        seams.DECLARE.resolve()(server_args, NAME, is_embedding=True)


def check(server_args: Any, hf_config: Any) -> None:
    flags = seams.RESOLVED.resolve()(server_args)
    others = parallelism.flags_of(flags, hf_config)
    if flags.enable_lora or flags.lora_paths:
        uses.check_lora("--enable-lora" if flags.enable_lora else "--lora-paths", hf_config, others)
        if flags.lora_target_modules:
            log_no_effect("--lora-target-modules", NoEffect.ADAPTERS)
    if flags.is_embedding or hf_config.architectures[0] in POOLED:
        uses.check_pooling(
            "--is-embedding" if server_args.is_embedding else True, hf_config, others
        )
        _check_sentence_transformer(flags.model_path, flags.revision)


def _check_sentence_transformer(model: str, revision: str | None) -> None:
    """SGLang would take the last token's state, whatever the checkpoint's modules say."""
    folder = folder_with(model, ["modules.json", "*Pooling/config.json"], revision=revision)
    if not (folder / "modules.json").is_file():
        return
    try:
        modules = json.loads((folder / "modules.json").read_bytes())
        paths = {each["type"].rpartition(".")[2]: each["path"] for each in modules}
        pooling = json.loads((folder / paths["Pooling"] / "config.json").read_bytes())
        modes = [name for name, on in pooling.items() if name.startswith("pooling_mode_") and on]
        modes += [f"pooling_mode_{mode}" for mode in [pooling.get("pooling_mode")] if mode]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise AtomError(f"cannot read the modules.json of {model}: {error!r}") from error
    others = [name for name in paths if name not in _SERVED_MODULES]
    if others := others + [mode for mode in modes if mode != "pooling_mode_lasttoken"]:
        cause = f"SGLang takes only the last token's state, and the model has {', '.join(others)}"
        raise AtomError(cause, "serve it under vLLM")
