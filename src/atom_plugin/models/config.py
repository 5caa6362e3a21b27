"""A checkpoint's config.json, in its old and new spellings. It records what is read of it."""

import fnmatch
from collections.abc import Mapping
from typing import Any

from atom_plugin.errors import ConfigError
from atom_plugin.models.config_values import check_values

# These describe training, tokens or the file itself, or repeat what other keys say.
_INERT = (
    "_*",
    "architectures",
    "auto_map",
    "model_type",
    "transformers_version",
    "*dtype",
    "*_token_id",
    "output_*",
    "return_dict",
    "use_cache",
    "id2label",
    "label2id",
    "problem_type",
    "*dropout",
    "*_pdrop",
    "cache_implementation",
    "initializer_range",
    "pretraining_tp",
    "ep_size",
    "*aux*",
    "router_jitter_noise",
    "chunk_size_feed_forward",
    "is_encoder_decoder",
    "qk_head_dim",
    "initial_context_length",
    # SGLang derives these and adds them to every config.
    "context_len",
    "v_head_dim",
    "swa_*head_dim",
)


class Config:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = _without_nulls(fields)
        self._read: set[str] = set()
        check_values(self._fields)

    def __getitem__(self, name: str) -> Any:
        if name not in self._fields:
            raise ConfigError(f"config.json lacks {name}")
        return self.get(name)

    def get(self, name: str, default: Any = None) -> Any:
        """Give a default only where leaving the key out has one meaning for the architecture."""
        self._read.add(name)
        return self._fields.get(name, default)

    def either(self, *spellings: str) -> Any:
        self.accept(*spellings)
        return self[next((name for name in spellings if name in self._fields), spellings[0])]

    def replaced(self, **fields: Any) -> "Config":
        changed = Config(self._fields | fields)
        changed._read = self._read
        return changed

    def of_layer(self, name: str, layer: int, known: tuple[str, ...]) -> str | None:
        """A layer's entry in a field that has one for each, if the config has that field."""
        if not (kinds := self.get(name)):
            return None
        kind = kinds[layer] if layer < len(kinds) else None
        if kind not in known:
            raise ConfigError(f"config.json: {name}[{layer}]={kind!r} is not supported")
        return kind

    def sliding_window(self, layer: int, slides: bool) -> int | None:
        """A layer's sliding window. `slides` is the family's rule, for a config that lists none."""
        if kind := self.of_layer("layer_types", layer, ("full_attention", "sliding_attention")):
            slides = kind == "sliding_attention"
        sliding_window = self.get("sliding_window")
        return sliding_window if slides else None

    def require(self, **implemented: Any) -> None:
        """Refuse a field that is set to anything but the one value that we implement."""
        for name, value in implemented.items():
            if self.get(name, value) != value:
                raise ConfigError(f"config.json: {name}={self[name]!r} is not supported")

    def accept(self, *names: str) -> None:
        """Count these keys as read: whatever they hold, the family gives the right result."""
        self._read.update(names)

    def was_read(self, name: str) -> bool:
        return name in self._read

    def unread(self) -> list[str]:
        """The keys that nothing has read, apart from those known to change no result."""
        names = sorted(self._fields.keys() - self._read)
        return [name for name in names if not any(fnmatch.fnmatch(name, p) for p in _INERT)]

    def rope(self, layer_type: str | None = None) -> dict[str, Any]:
        scaling, parameters = self.get("rope_scaling"), self.get("rope_parameters")
        given = scaling or parameters or {}
        given = _without_nulls(Config(given)[layer_type] if layer_type else given)
        self.accept("rope_theta")
        longest = self["max_position_embeddings"]
        trained = given.get("original_max_position_embeddings", longest)
        return {
            "rope_type": given.get("type", "default"),
            "rope_theta": given.get("rope_theta") or self["rope_theta"],
            "partial_rotary_factor": self.get("partial_rotary_factor", 1.0),
            **given,
            "max_position_embeddings": longest,
            "original_max_position_embeddings": self.get(
                "original_max_position_embeddings", trained
            ),
        }


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
