"""What the operator asked for, in neither host's words."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any


class Method(str, Enum):
    NGRAM = "ngram"
    DRAFT_MODEL = "draft_model"
    MTP = "mtp"
    EAGLE = "eagle"
    EAGLE3 = "eagle3"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Speculation:
    method: Method
    max_drafts: int  # for one request in one step
    ngram_sizes: range = range(0)  # how many of the last tokens may be looked up
    model: str = ""  # the folder or name that holds the drafter's weights
    revision: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)  # its config, as our models read it
    may_split: bool = True  # over the target's ranks. Otherwise each has a whole draft model.
