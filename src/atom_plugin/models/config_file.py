"""Reads a model's config.json through transformers, as the hosts do."""

import contextlib
from collections.abc import Iterator
from typing import Any

from atom_plugin.errors import AtomError, ConfigError


def read_raw(model: str, revision: str | None = None) -> dict[str, Any]:
    """The file's own keys."""
    from transformers import PreTrainedConfig

    with _blaming(model):
        raw, _ = PreTrainedConfig.get_config_dict(model, revision=revision)
        if not raw:
            raise FileNotFoundError("it has no config.json")
    return raw


def read_fields(model: str) -> dict[str, Any]:
    """The config as a host would hand it to us, with transformers' defaults filled in."""
    from transformers import AutoConfig, DeepseekV3Config

    raw = read_raw(model)
    with _blaming(model):
        if raw.get("model_type") == "kimi_k2":  # which transformers knows only by that name
            return DeepseekV3Config.from_dict(raw).to_dict()
        return AutoConfig.from_pretrained(model, trust_remote_code=False).to_dict()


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
