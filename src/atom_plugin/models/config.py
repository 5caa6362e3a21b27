"""A checkpoint's config.json, in its old and new spellings."""

from collections.abc import Mapping
from typing import Any

from atom_plugin.errors import AtomError


class Config:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = _without_nulls(fields)

    def __getitem__(self, name: str) -> Any:
        if name not in self._fields:
            raise AtomError(f"config.json lacks {name}")
        return self._fields[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self._fields.get(name, default)

    def either(self, *spellings: str) -> Any:
        return self[next((name for name in spellings if name in self._fields), spellings[0])]

    def replaced(self, **fields: Any) -> "Config":
        return Config(self._fields | fields)

    def of_layer(self, name: str, layer: int, known: tuple[str, ...]) -> str | None:
        """A layer's entry in a field that has one for each, if the config has that field."""
        if not (kinds := self.get(name)):
            return None
        kind = kinds[layer] if layer < len(kinds) else None
        if kind not in known:
            raise AtomError(f"config.json: {name}[{layer}]={kind!r} is not supported")
        return kind

    def window(self, layer: int, slides: bool) -> int | None:
        """A layer's sliding window. `slides` is the family's rule, for a config that lists none."""
        if kind := self.of_layer("layer_types", layer, ("full_attention", "sliding_attention")):
            slides = kind == "sliding_attention"
        return self.get("sliding_window") if slides else None

    def require(self, **implemented: Any) -> None:
        """Refuse a field that is set to anything but the one value that we implement."""
        for name, value in implemented.items():
            if self.get(name, value) != value:
                raise AtomError(f"config.json: {name}={self[name]!r} is not supported")

    def rope(self) -> dict[str, Any]:
        given = _without_nulls(self.get("rope_scaling") or self.get("rope_parameters") or {})
        longest = self["max_position_embeddings"]
        trained = given.get("original_max_position_embeddings", longest)
        return {
            "rope_type": given.get("type", "default"),
            "rope_theta": self.get("rope_theta", 10000.0),
            "partial_rotary_factor": self.get("partial_rotary_factor", 1.0),
            **given,
            "max_position_embeddings": longest,
            "original_max_position_embeddings": self.get(
                "original_max_position_embeddings", trained
            ),
        }


def read_fields(model: str) -> dict[str, Any]:
    """A model's config as a host would hand it to us, with transformers' defaults filled in."""
    from transformers import AutoConfig, DeepseekV3Config

    try:
        given, _ = DeepseekV3Config.get_config_dict(model)
        if given.get("model_type") == "kimi_k2":  # which transformers knows only by that name
            return DeepseekV3Config.from_dict(given).to_dict()
        return AutoConfig.from_pretrained(model, trust_remote_code=False).to_dict()
    except Exception as error:  # Its validators share no base class.
        raise AtomError(
            f"cannot read the config of {model}: {' '.join(str(error).split())}"
        ) from error


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
