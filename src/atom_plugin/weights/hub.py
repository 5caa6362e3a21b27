"""Downloads a model's files from the hub."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError


def folder_with(
    model: str,
    patterns: Sequence[str],
    ignore: Sequence[str] = (),
    revision: str | None = None,
    cache_dir: str | None = None,
) -> Path:
    """`model` itself if it is a folder. Otherwise those files, from the commit of its config.json.

    Asked for a branch, a mirror of the hub may name a newer commit than the one that it holds.
    """
    if Path(model).is_dir():
        return Path(model)
    with contextlib.suppress(EntryNotFoundError):  # A tokenizer's repository needs no config.
        config = huggingface_hub.hf_hub_download(
            model, "config.json", revision=revision, cache_dir=cache_dir
        )
        revision = Path(config).parent.name
    return Path(
        huggingface_hub.snapshot_download(
            model,
            revision=revision,
            cache_dir=cache_dir,
            allow_patterns=list(patterns),
            ignore_patterns=list(ignore),
        )
    )
