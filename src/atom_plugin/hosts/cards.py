"""AMD cards that a process can pretend to have, so that a host can be configured without one."""

import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any


@dataclass(frozen=True)
class Card:
    name: str
    arch: str
    capability: tuple[int, int]
    compute_units: int  # as HIP counts them, which on a Radeon is in pairs
    memory: int
    warp_size: int = 64


CARDS = {
    "mi300x": Card("AMD Instinct MI300X", "gfx942", (9, 4), 304, 192 << 30),
    "mi355x": Card("AMD Instinct MI355X", "gfx950", (9, 5), 256, 288 << 30),
    "r9700": Card("AMD Radeon AI PRO R9700", "gfx1201", (12, 0), 32, 32 << 30, warp_size=32),
}
CARDS_IN_A_NODE = 8


def answer_device_queries(card: Card) -> None:
    """From here on torch describes a node of these cards. Nothing can run on them."""
    import torch

    properties = SimpleNamespace(
        name=card.name,
        gcnArchName=card.arch,
        major=card.capability[0],
        minor=card.capability[1],
        multi_processor_count=card.compute_units,
        total_memory=card.memory,
        warp_size=card.warp_size,
    )
    torch.version.hip, torch.version.cuda = torch.version.hip or "7.2.0", None
    answers = {
        "is_available": True,
        "device_count": CARDS_IN_A_NODE,
        "current_device": 0,
        "get_device_properties": properties,
        "get_device_name": card.name,
        "get_device_capability": card.capability,
        "mem_get_info": (card.memory, card.memory),
    }
    for query, answer in answers.items():
        setattr(torch.cuda, query, lambda *_, answer=answer, **__: answer)


def leave_gpu_libraries_empty() -> None:
    """On ROCm the hosts import kernel libraries, which cannot load without a card."""
    sys.meta_path.insert(0, _EmptyGpuLibraries())


class _EmptyGpuLibraries:
    """Whatever is asked of these modules is there, and fails if it is called."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name.partition(".")[0] in ("aiter", "common_ops"):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        from unittest.mock import Mock

        def attribute(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            return Mock(side_effect=ImportError(f"{module.__name__}.{name} needs a GPU"))

        vars(module).update(__file__=None, __getattr__=attribute)
