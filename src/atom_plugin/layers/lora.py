"""Gives projections slots for LoRA adapters. Each token of a step names its own slot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from atom_plugin.contract import LoraLimits, LowRank
from atom_plugin.errors import AtomError
from atom_plugin.kernels.interface import (
    Backend,
    Linear,
    Lora,
    LoraSpec,
    Projection,
    UpdatedGatedLinear,
)
from atom_plugin.weights.matrices import ALL

NO_SLOT = -1
Updates = Mapping[str, LowRank]  # by module


@dataclass(frozen=True)
class Cut:
    """The part of a module's matrix that a rank holds, in the order in which it holds it."""

    module: str
    outputs: int
    inputs: int
    rows: slice | list[int] = field(default_factory=lambda: ALL)
    columns: slice | list[int] = field(default_factory=lambda: ALL)
    scale: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        return _count(self.rows, self.outputs), _count(self.columns, self.inputs)


@dataclass(frozen=True)
class CutProjection(Projection):
    cut: Cut | None = field(default=None, repr=False)


class AdapterSlots:
    """`fused` names the parts of each module that the checkpoint stores as one, and their rows."""

    def __init__(
        self,
        backend: Backend,
        dtype: torch.dtype,
        limits: LoraLimits,
        tokens: int,
        fused: Mapping[str, Mapping[str, int]],
    ) -> None:
        self.limits, self._backend, self._dtype, self._fused = limits, backend, dtype, fused
        self._token_slots = torch.full((tokens,), NO_SLOT, dtype=torch.int32, device=backend.device)
        self._sites: dict[str, tuple[Cut, Lora]] = {}
        self._pointed = 0

    def around(self, linear: Linear, cuts: Sequence[Cut]) -> Linear:
        """`linear` gives these modules' outputs side by side."""
        update = self._updater(cuts)

        def adapted(out: Tensor, x: Tensor) -> None:
            linear(out, x)
            update(out, x)

        return adapted

    def within(self, gated: UpdatedGatedLinear, cuts: Sequence[Cut], zeros: Tensor) -> Linear:
        """Of a gate and its partner. `zeros` is a buffer for their updates."""
        update = self._updater(cuts)

        def adapted(out: Tensor, x: Tensor) -> None:
            update(updates := zeros[: len(x)], x)
            gated(out, x, updates, self._token_slots[: len(x)])

        return adapted

    def _updater(self, cuts: Sequence[Cut]) -> Linear:
        slots, rank = self.limits
        ops = [self._backend.lora(LoraSpec(slots, rank, *cut.shape, self._dtype)) for cut in cuts]
        self._sites |= {cut.module: (cut, op) for cut, op in zip(cuts, ops, strict=True)}
        widths = [cut.shape[0] for cut in cuts]

        def update(out: Tensor, x: Tensor) -> None:
            token_slots = self._token_slots[: x.shape[0]]
            for op, piece in zip(ops, out.split_with_sizes(widths, 1), strict=True):
                op(piece, x, token_slots)

        return update

    def fit(self, updates: Updates) -> Updates:
        """This rank's part of each, in main memory. Refuses one that does not fit the model."""
        fitted = {}
        for module, (a, b, scale) in self._unfused(updates).items():
            if module not in self._sites:
                raise AtomError(f"{module} is not a projection of this model that takes adapters")
            cut, _ = self._sites[module]
            _require_shape(module, a, b, cut.outputs, cut.inputs)
            if len(a) > self.limits.rank:
                cause = f"{module} has rank {len(a)}, and --max-lora-rank is {self.limits.rank}"
                raise AtomError(cause)
            a, b = (x.to(self._dtype, copy=True) for x in (a[:, cut.columns], b[cut.rows]))
            fitted[module] = LowRank(a, b, scale * cut.scale)
        return fitted

    def failing(self) -> Updates:
        """In place of an adapter that is lost. Its tokens get NaN, and fail their requests."""
        cut, _ = next(iter(self._sites.values()))
        outputs, inputs = cut.shape
        a, b = (torch.zeros(shape, dtype=self._dtype) for shape in ((1, inputs), (outputs, 1)))
        return {cut.module: LowRank(a, b, torch.nan)}

    def load(self, slot: int, fitted: Updates) -> None:
        for module, (_, op) in self._sites.items():
            op.load(slot, fitted.get(module))

    def point(self, token_slots: np.ndarray) -> None:
        """Of a step's tokens. Any that pad it have no adapter."""
        padded = np.full(max(len(token_slots), self._pointed), NO_SLOT, np.int32)
        padded[: len(token_slots)], self._pointed = token_slots, len(token_slots)
        self._token_slots[: len(padded)] = torch.from_numpy(padded)

    def _unfused(self, updates: Updates) -> Updates:
        apart = {module: each for module, each in updates.items() if module not in self._fused}
        for module in updates.keys() & self._fused.keys():
            (a, b, scale), parts = updates[module], self._fused[module]
            _require_shape(module, a, b, sum(parts.values()), a.shape[1])
            pieces = zip(parts, b.split(list(parts.values())), strict=True)
            apart |= {part: LowRank(a, piece, scale) for part, piece in pieces}
        return apart


def _require_shape(module: str, a: Tensor, b: Tensor, *shape: int) -> None:
    if (found := (len(b), a.shape[1])) != shape:
        cause = f"its {module} is {list(found)}, and the model's {list(shape)}"
        raise AtomError(cause, "choose an adapter that was trained for this model")


def _count(part: slice | list[int], total: int) -> int:
    return len(range(total)[part] if isinstance(part, slice) else part)
