"""How much memory a host's KV cache gets on a CPU, and how it is allocated."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from atom_plugin import machine
from atom_plugin.kernels.cpu.memory import mapped_zeros
from atom_plugin.log import logger


def default_budget(processes: int, reserved: int = 0) -> int:
    """`reserved` is for weights that have not been loaded yet."""
    return (machine.free_memory() - reserved) // 2 // processes


def warn_of_shorter_context(wanted: int, fits: int, budget: int) -> None:
    logger.warning(
        "atom: one request of %d tokens does not fit the KV cache (%.2f GiB, half the free"
        " memory), so the longest is lowered to %d",
        wanted,
        budget / 2**30,
        fits,
    )


class LazyZeros(TorchFunctionMode):
    """Inside it, `torch.zeros` maps huge pages instead of writing gigabytes at start-up."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.zeros and torch.device(kwargs.get("device") or "cpu").type == "cpu":
            like = func(*args, **{**kwargs, "device": "meta"})
            return mapped_zeros(like.shape, like.dtype)
        return func(*args, **kwargs)
