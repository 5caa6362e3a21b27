"""Checks a model's tokenizer files. Without them, transformers may make up an empty vocabulary."""

import fnmatch
import json
from pathlib import Path

from atom_plugin.errors import CheckpointError
from atom_plugin.weights.hub import folder_with

_VOCABULARIES = ("tokenizer.json", "*.model", "*.model.v*", "*vocab*", "*tiktoken*", "tekken*")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_FIX = (
    "download the tokenizer again, or name another with --tokenizer (vLLM) or --tokenizer-path"
    " (SGLang)"
)


def check_tokenizer(model: str) -> None:
    """`model` is a folder or a name on the hub."""
    folder = folder_with(model, [*_VOCABULARIES, *_SETTINGS])
    vocabularies = [
        path
        for path in folder.iterdir()
        if path.is_file() and any(fnmatch.fnmatch(path.name, p) for p in _VOCABULARIES)
    ]
    # The others are not read where this one exists.
    if (folder / "tokenizer.json").is_file():
        vocabularies = [folder / "tokenizer.json"]
    settings = [folder / name for name in _SETTINGS if (folder / name).is_file()]
    parsed = {path.name: _parse(path) for path in (*vocabularies, *settings)}
    has_own_code = "auto_map" in parsed.get("tokenizer_config.json", {})
    if not vocabularies and not has_own_code:
        raise CheckpointError(f"{model} has no tokenizer, such as a tokenizer.json", _FIX)


def _parse(path: Path) -> dict:
    try:
        if not path.stat().st_size:
            raise ValueError("it is empty")
        return dict(json.loads(path.read_bytes())) if path.suffix == ".json" else {}
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error})", _FIX) from error
