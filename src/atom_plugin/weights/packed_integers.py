"""Finds and checks the tensors of a matrix in AWQ, GPTQ, or compressed-tensors' or Quark's INT4."""

import functools

import torch
from torch import Tensor

from atom_plugin.errors import CheckpointError
from atom_plugin.quantised import Element, Quantised
from atom_plugin.weights.checkpoint import Checkpoint
from atom_plugin.weights.formats import Layout, Packing, Scheme
from atom_plugin.weights.int4_view import Int4View
from atom_plugin.weights.nibbles import Nibbles, words_for

_SCALES = "F32", "F16", "BF16"


def qweight_of(name: str) -> str:
    return f"{name.removesuffix('.weight')}.qweight"


class PackedMatrix:
    """`name` is what the matrix would be called in floats."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, scheme: Scheme, shape: tuple[int, ...]
    ) -> None:
        assert scheme.packing
        self._checkpoint, self._scheme = checkpoint, scheme
        self._packing: Packing = scheme.packing
        self._outer, self._outputs, self._inputs = shape[:-2], shape[-2], shape[-1]
        self._groups = -(-self._inputs // (scheme.group or self._inputs))
        layout, module = self._packing.layout, name.removesuffix(".weight")
        if layout in (Layout.AWQ, Layout.GPTQ):
            names = [f"{module}.{part}" for part in ("qweight", "scales", "qzeros", "g_idx")]
            checkpoint.allow_zeros(f"{module}.bias")  # AutoGPTQ gave every layer one.
        else:
            names = [name, f"{name}_scale", f"{name}_zero_point", f"{name}_g_idx"]
        if layout is Layout.COMPRESSED_TENSORS:
            names[0] = f"{name}_packed"
            checkpoint.discard(
                [f"{name}_shape"]
            )  # The config gives it, and the others are checked.
        self._codes, self._scales, self._zero_points, self._g_idx = names

    def view(self) -> Int4View | Quantised:
        if self._scheme.element is Element.INT8:
            return self._int8()
        has_zero_points = not self._packing.symmetric or self._zero_points in self._checkpoint
        scales_name, zero_points_name = map(
            self._checkpoint.stored_name, (self._scales, self._zero_points)
        )
        return Int4View(
            codes=self._view_codes(),
            scales=self._for_each_group(self._scales, self._outputs, _SCALES),
            zero_points=self._view_zero_points() if has_zero_points else None,
            symmetric=self._packing.symmetric,
            group=self._scheme.group,
            inputs=self._inputs,
            rows=range(self._outputs),
            dtype=self._checkpoint.dtype,
            scales_name=scales_name,
            zero_points_name=zero_points_name,
            by_group=self._inputs_by_group(),
        )

    def _view_codes(self) -> Nibbles:
        packing, outputs, inputs = self._packing, self._outputs, self._inputs
        is_quark = packing.layout is Layout.QUARK
        down_rows = packing.layout is Layout.AWQ or (is_quark and self._scheme.group is not None)
        if down_rows:
            words = self._words(self._codes, inputs, words_for(outputs)).mT
        elif packing.layout is Layout.GPTQ:
            words = self._words(self._codes, words_for(inputs), outputs).mT
        else:
            words = self._words(self._codes, outputs, words_for(inputs))
        return Nibbles(words, down_rows, packing.interleaved, packing.signed)

    def _view_zero_points(self) -> Nibbles:
        packing = self._packing
        return Nibbles(
            self._for_each_group(self._zero_points, words_for(self._outputs), ("I32",)),
            down_rows=True,
            interleaved=packing.interleaved,
            signed=packing.signed,
            less_one=packing.zero_points_less_one,
        )

    def _for_each_group(self, name: str, rows: int, dtypes: tuple[str, ...]) -> Tensor:
        """As [..., rows, groups]."""
        view = functools.partial(self._checkpoint.view, name, *self._outer, dtypes=dtypes)
        if self._packing.layout is Layout.COMPRESSED_TENSORS:
            return view(rows, self._groups)
        if self._packing.layout is Layout.QUARK and self._scheme.group is None:
            return view(rows)[..., None]
        return view(self._groups, rows).mT

    def _words(self, name: str, rows: int, columns: int) -> Tensor:
        return self._checkpoint.view(name, *self._outer, rows, columns, dtypes=["I32"])

    def _inputs_by_group(self) -> Tensor | None:
        """None if they are in order."""
        act_order, group = self._packing.act_order, self._scheme.group or self._inputs
        if not act_order and self._g_idx not in self._checkpoint:
            return None
        name = self._checkpoint.stored_name(self._g_idx)
        g_idx = self._checkpoint.view(self._g_idx, self._inputs, dtypes=["I32", "I64"])
        if g_idx.is_meta:
            return _any_order(self._inputs) if act_order else None
        in_order = torch.arange(self._inputs, device=g_idx.device) // group
        is_unset = self._packing.layout is Layout.COMPRESSED_TENSORS and bool((g_idx == -1).all())
        if is_unset or (g_idx == in_order).all():
            return None
        groups, inputs = g_idx.sort(stable=True)
        if groups[0] < 0 or groups[-1] >= self._groups:
            raise CheckpointError(
                f"tensor {name} names the groups {groups[0]} to {groups[-1]}, but the config"
                f" implies 0 to {self._groups - 1}"
            )
        if (groups != in_order).any():
            raise CheckpointError(f"tensor {name} does not put {group} inputs in each group")
        return inputs

    def _int8(self) -> Quantised:
        """Of symmetric GPTQ. Only an override has it, so it is read whole."""
        words = self._words(self._codes, -(-self._inputs // 4), self._outputs)
        scales = self._for_each_group(self._scales, self._outputs, _SCALES).float()
        zero_points = self._for_each_group(self._zero_points, -(-self._outputs // 4), ("I32",))
        if self._inputs_by_group() is not None:
            raise CheckpointError(f"tensor {self._g_idx} is in act-order, which the config denies")
        if words.is_meta:
            codes = words.new_empty(*scales.shape[:-1], self._inputs, dtype=torch.uint8)
        else:
            codes = words.mT.contiguous().view(torch.uint8)[..., : self._inputs] ^ 0x80
            middle = 0x7F if self._packing.zero_points_less_one else 0x80
            if (zero_points.mT.view(torch.uint8)[..., : self._outputs] != middle).any():
                raise CheckpointError(f"tensor {self._zero_points} is not symmetric")
            if not scales.isfinite().all():
                raise CheckpointError(f"tensor {self._scales} holds a scale that is not finite")
        return Quantised(Element.INT8, codes, scales, self._scheme.group, self._checkpoint.dtype)


@functools.cache
def _any_order(inputs: int) -> Tensor:
    """Stands in where no tensor is read, so that a dry run counts the padding of a real one."""
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(0), device="cpu")
