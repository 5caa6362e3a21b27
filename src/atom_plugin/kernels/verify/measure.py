"""What the self-checks share: their inputs, the reference, and the error that is allowed."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.kernels.verify import cases

REFERENCE = ReferenceBackend()
CPU = torch.device("cpu")
ROWS = (1, 19)  # GEMM libraries have kernels of their own for a single row
# Real weights have outliers that the shared cases lack. A wrong kernel is off by far more.
_MARGIN = 2


def moved(argument: Any, device: torch.device) -> Any:
    return mapped(argument, lambda tensor: tensor.to(device))


def mapped(argument: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A factory's argument, with each tensor in it changed."""
    if isinstance(argument, Tensor):
        return change(argument)
    if dataclasses.is_dataclass(argument) and not isinstance(argument, type):
        fields = {name: mapped(value, change) for name, value in vars(argument).items()}
        return dataclasses.replace(argument, **fields)
    return argument


def normal(dtype: torch.dtype, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(len(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype)


def allowed_error(dtype: torch.dtype) -> float:
    return cases.TOLERANCE[dtype] * _MARGIN


def excess(found: Sequence[Tensor], wanted: Sequence[Tensor], dtype: torch.dtype) -> float:
    return cases.error(found, wanted) / allowed_error(dtype)
