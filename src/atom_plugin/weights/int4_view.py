"""An INT4 matrix that is still in its file, of which a rank unpacks only its own part."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from atom_plugin.errors import CheckpointError
from atom_plugin.quantised import Element, InputOrder, Quantised
from atom_plugin.weights.formats import GROUP_UNIT
from atom_plugin.weights.nibbles import Indices, Nibbles, as_index

_PIECE = 2**22  # codes that are unpacked at once


@dataclass(frozen=True)
class _Columns:
    """What a part stores, column by column."""

    inputs: Indices  # of the whole matrix
    group: int | None
    groups: Indices  # for each group of the part, that of the whole matrix
    order: Tensor | None = None  # `inputs`, counted within the part, unless they are in order
    is_padding: Tensor | None = None


@dataclass(frozen=True)
class Int4View:
    """Stands for [..., outputs, inputs]."""

    codes: Nibbles
    scales: Tensor  # [..., outputs, groups]
    zero_points: Nibbles | None  # as `scales`
    symmetric: bool  # Any zero points are then checked, and dropped.
    group: int | None
    inputs: int
    rows: Indices  # those of the stored matrix that it has
    dtype: torch.dtype
    scales_name: str
    zero_points_name: str
    by_group: Tensor | None = None  # the inputs, group by group, where that is not their order
    takes_inputs_by_group: bool = False  # what feeds it has been reordered so

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.scales.shape[:-2], len(self.rows), self.inputs])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: tuple[Any, slice | list[int], slice]) -> "Int4View":
        """Only as `view[..., rows, :]`."""
        _, wanted, _ = index
        if isinstance(self.rows, range) and isinstance(wanted, slice) and wanted.step is None:
            return replace(self, rows=self.rows[wanted])
        return replace(self, rows=_listed(self.rows)[wanted])

    def of_experts(self, experts: slice) -> "Int4View":
        def cut(nibbles: Nibbles) -> Nibbles:
            return replace(nibbles, words=nibbles.words[experts])

        zero_points = self.zero_points and cut(self.zero_points)
        return replace(
            self, codes=cut(self.codes), scales=self.scales[experts], zero_points=zero_points
        )

    def read(self, part: slice, device: torch.device) -> Quantised:
        """Its rows, and any run of its inputs."""
        wanted = range(self.inputs)[part]
        columns = self._columns(wanted)
        outer, stored = self.shape[:-1], len(columns.inputs)
        codes = torch.empty(*outer, stored // 2, dtype=torch.uint8, device=device)
        scales = torch.empty(*outer, len(columns.groups), dtype=self.scales.dtype, device=device)
        zero_points = None if self.symmetric else torch.empty_like(scales, dtype=torch.uint8)
        order = None
        if columns.order is not None:
            indices = columns.order.to(device, torch.int32).expand(*outer[:-1], stored)
            order = InputOrder(indices.contiguous(), len(wanted))
        loaded = Quantised(
            Element.INT4,
            codes,
            scales,
            columns.group,
            self.dtype,
            zero_points=zero_points,
            input_order=order,
        )
        step = max(_PIECE // stored, 1)
        for first in range(0, 0 if device.type == "meta" else len(self.rows), step):
            self._fill(loaded, slice(first, first + step), columns)
        return loaded

    def _fill(self, loaded: Quantised, piece: slice, columns: _Columns) -> None:
        rows = self.rows[piece]
        scales = self.scales[..., as_index(rows), :][..., as_index(columns.groups)]
        # A negative scale is sound: some libraries use one to reach the code -8.
        if not scales.isfinite().all():
            raise CheckpointError(f"tensor {self.scales_name} holds a scale that is not finite")
        loaded.scales[..., piece, :] = scales
        zero_points = torch.full_like(scales, 8, dtype=torch.uint8)
        if self.zero_points:
            zero_points = self.zero_points.take(rows, columns.groups)
        if loaded.zero_points is not None:
            loaded.zero_points[..., piece, :] = zero_points
        elif (zero_points != 8).any():
            raise CheckpointError(
                f"tensor {self.zero_points_name} holds a zero point off the middle code, but the"
                " config says that the weights are symmetric",
                "correct its sym or its checkpoint_format, or export the checkpoint again",
            )
        if columns.is_padding is None:
            loaded.codes[..., piece, :] = self.codes.take_pairs(rows, columns.inputs)
            return
        zeros = zero_points.repeat_interleave(GROUP_UNIT, dim=-1)
        codes = torch.where(columns.is_padding, zeros, self.codes.take(rows, columns.inputs))
        loaded.codes[..., piece, :] = codes[..., ::2] | codes[..., 1::2] << 4

    def _columns(self, wanted: range) -> _Columns:
        start, stop, group = wanted.start, wanted.stop, self.group
        if self.by_group is not None and not self.takes_inputs_by_group:
            if group and len(wanted) == self.inputs and self.inputs % 2 == 0:
                return _Columns(self.by_group, group, range(self.scales.shape[-1]), self.by_group)
            return self._padded(wanted)
        if start % GROUP_UNIT or stop % (2 if stop == self.inputs else GROUP_UNIT):
            return self._padded(wanted)
        inputs = wanted if self.by_group is None else self.by_group[start:stop]
        if group is None:
            return _Columns(inputs, None, range(1))
        groups = range(start // group, -(-stop // group))
        if start % group == 0 or len(groups) == 1:
            return _Columns(inputs, group, groups)
        smaller = math.gcd(start, group)
        return _Columns(inputs, smaller, _listed(range(start, stop, smaller)) // group)

    def _padded(self, wanted: range) -> _Columns:
        """For a part with uneven numbers of inputs from the groups. Each is filled up to 32s."""
        count, group = self.scales.shape[-1], self.group or self.inputs
        by_group = _listed(range(self.inputs)) if self.by_group is None else self.by_group
        if self.takes_inputs_by_group or self.by_group is None:
            places = _listed(wanted)  # among the inputs, group by group
            order = places - wanted.start
        else:
            (places,) = ((by_group >= wanted.start) & (by_group < wanted.stop)).nonzero().T
            order = by_group[places] - wanted.start
        owners = places // group
        counts = owners.bincount(minlength=count)
        chunks = (counts + GROUP_UNIT - 1) // GROUP_UNIT
        padding = chunks * GROUP_UNIT - counts
        slots = _listed(range(len(places))) + (padding.cumsum(0) - padding)[owners]

        def spread(values: Tensor, filler: int) -> Tensor:
            return values.new_full((int(chunks.sum()) * GROUP_UNIT,), filler).index_put(
                (slots,), values
            )

        return _Columns(
            spread(by_group[places], 0),
            GROUP_UNIT,
            torch.repeat_interleave(chunks),
            spread(order, 0),
            spread(torch.zeros_like(places, dtype=torch.bool), True),
        )


def _listed(indices: Indices) -> Tensor:
    if isinstance(indices, Tensor):
        return indices
    return torch.arange(indices.start, indices.stop, indices.step, device="cpu")
