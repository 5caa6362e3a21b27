"""Reads a model's config.json through transformers, as the hosts do."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

from atom_plugin.errors import AtomError, ConfigError
from atom_plugin.models.registry import TEXT_PARTS

TAKES_IMAGES = "atom_takes_images"  # set in a host's multimodal config, if we serve all of it


def read_raw(model: str, revision: str | None = None) -> dict[str, Any]:
    """The file's own keys."""
    from transformers import PreTrainedConfig

    with _blaming(model):
        raw, _ = PreTrainedConfig.get_config_dict(model, revision=revision)
        if not raw:
            raise FileNotFoundError("it has no config.json")
    return raw


def read_fields(model: str, revision: str | None = None) -> dict[str, Any]:
    """The config as a host would hand it to us, with transformers' defaults filled in."""
    from transformers import AutoConfig, DeepseekV3Config

    raw = read_raw(model, revision)
    with _blaming(model):
        if raw.get("model_type") == "kimi_k2":  # which transformers knows only by that name
            return DeepseekV3Config.from_dict(raw).to_dict()
        config = AutoConfig.from_pretrained(model, revision=revision, trust_remote_code=False)
        return (text_part(config) or config).to_dict()


def text_architecture(raw: Mapping[str, Any]) -> str | None:
    """Of the text model inside a multimodal one, if it is ours."""
    match raw:
        case {"architectures": [str() as outer, *_], "text_config": {"model_type": str() as inner}}:
            return TEXT_PARTS.get(outer, {}).get(inner)
    return None


def text_part(config: Any) -> Any:
    """The transformers config of the text model inside a multimodal one, if it is ours."""
    if not (architecture := text_architecture(config.to_dict())):
        return None
    text = copy.deepcopy(config.text_config)
    text.architectures, text.name_or_path = [architecture], config.name_or_path
    for name in ("quantization_config", "dtype", "tie_word_embeddings", "eos_token_id"):
        if (value := getattr(config, name, None)) is not None:  # These describe the whole.
            setattr(text, name, value)
    return text


def takes_images(config: Any) -> bool:
    return getattr(config, TAKES_IMAGES, False)


def served_text(config: Any) -> Any:
    """The part of a host's config that describes our model."""
    return config.text_config if takes_images(config) else config


def architecture_of(raw: dict[str, Any]) -> str:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    match raw.get("architectures"):
        case [str() as first, *_]:
            return first
    likely = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(raw.get("model_type")), "ITS_CLASS")
    raise ConfigError(
        "config.json lists no architectures, so it does not say what the model is for",
        f'add "architectures": ["{likely}"] to it, if it generates text',
    )


@contextlib.contextmanager
def _blaming(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers' validators share no base class.
        raise AtomError(
            f"cannot read the config of {model}: {' '.join(str(error).split())}",
            "check the name or folder and its config.json. A gated model needs `hf auth login`",
        ) from error
