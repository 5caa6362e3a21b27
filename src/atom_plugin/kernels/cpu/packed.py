"""Weights in the panels that the native matrix product reads."""

import math
from typing import Any

import torch
from torch import Tensor

from atom_plugin.kernels.cpu import abi
from atom_plugin.kernels.cpu.library import Library
from atom_plugin.kernels.cpu.memory import Arena
from atom_plugin.kernels.interface import SILU, Gating, Projection, Unsupported
from atom_plugin.quantised import Element, Quantised, Weight, alike


class Packed:
    """One projection, or a gate and its partner interleaved. It keeps no other copy.

    Experts are packed one after another, and `weights` is the first.
    """

    def __init__(
        self,
        library: Library,
        arena: Arena,
        *parts: Projection,
        gating: Gating = SILU,
        soft_cap: float | None = None,
    ) -> None:
        self._library, first = library, parts[0].weight
        self.dtype = abi.supported(first.dtype)
        *experts, outputs, inputs = first.shape
        columns = first.stored_columns if isinstance(first, Quantised) else inputs
        self.count, self.outputs, self.inputs = experts[0] if experts else 1, outputs, inputs
        if not alike(*(part.weight for part in parts)):
            raise ValueError("a gate and its partner must be in one format")
        padded, dtype = outputs + -outputs % (abi.UNIT // len(parts)), abi.DTYPES[self.dtype]
        self._bias = self._interleaved_biases(parts, padded)
        self.weights = abi.Weights(
            panels=None,
            dtype=dtype,
            element=dtype,
            inputs=columns,
            outputs=outputs,
            span=abi.CHUNK,
            gated=len(parts) > 1,
            bias=None if self._bias is None else self._bias.data_ptr(),
            scale=parts[0].scale,
            soft_cap=soft_cap or 0,
            slope=gating.slope,
            cubic=gating.cubic,
            limit=gating.limit,
            offset=gating.offset,
        )
        row_bytes = (inputs + -inputs % abi.CHUNK) * self.dtype.itemsize
        if isinstance(first, Quantised):
            row_bytes = self._describe(first, parts[-1].weight)
        self.weights.bytes = len(parts) * padded * row_bytes
        self._panels = arena.zeros((self.count, self.weights.bytes), torch.uint8)
        self.weights.panels = self._panels.data_ptr()
        for is_up, part in enumerate(parts):
            for index, panels in enumerate(self._panels):
                self._pack(panels, part.weight[index] if experts else part.weight, is_up)

    def __call__(self, out: Tensor, x: Tensor) -> None:
        self._library.call(self._linear(out, x, self.dtype))

    def with_updates(self, out: Tensor, x: Tensor, updates: Tensor, token_slots: Tensor) -> None:
        call = self._linear(out, x, self.dtype)
        call.token_slots = abi.pointer("token_slots", token_slots, torch.int32, call.tokens)
        call.updates = abi.rows("updates", updates, self.dtype, call.tokens, 2 * self.outputs)
        self._library.call(call)

    def logits(self, out: Tensor, x: Tensor) -> None:
        self._library.call(self._linear(out, x, torch.float32))

    def embed(self, out: Tensor, token_ids: Tensor) -> None:
        self.embed_part(out, token_ids, 0, self.outputs)

    def embed_part(self, out: Tensor, token_ids: Tensor, first: int, total: int) -> None:
        if self.weights.input_order:
            raise Unsupported(
                "the cpu back end cannot read an embedding whose columns are reordered"
            )
        tokens = token_ids.shape[0]
        ids = abi.indices("token_ids", token_ids, tokens)
        rows = abi.rows("out", out, self.dtype, tokens, self.inputs)
        self._library.call(
            abi.Embed(
                weights=self.weights, first=first, total=total, tokens=tokens, ids=ids, out=rows
            )
        )

    def by_head(self, out: Tensor, x: Tensor) -> None:
        tokens, heads, size = x.shape[0], self.count, self.dtype.itemsize
        x_rows, out_rows = [
            abi.Rows(
                data=abi.pointer(name, each, self.dtype, tokens, heads, width),
                stride=each.stride(0) * size,
            )
            for name, each, width in (("x", x, self.inputs), ("out", out, self.outputs))
        ]
        first = abi.Linear(
            weights=self.weights,
            tokens=tokens,
            out_dtype=self.weights.dtype,
            x=x_rows,
            out=out_rows,
        )
        self._library.call(
            abi.HeadLinear(
                first=first, heads=heads, x_step=x.stride(1) * size, out_step=out.stride(1) * size
            )
        )

    def _describe(self, weight: Quantised, partner: Any) -> int:
        """Tells `weights` the format, and returns the bytes that one output takes."""
        input_quant, inputs = weight.input_quant, weight.stored_columns
        for group in weight.groups:
            if group % abi.CHUNK:
                raise Unsupported(f"the cpu back end takes groups in multiples of {abi.CHUNK}")
        self.weights.element = abi.ELEMENTS[weight.element]
        self.weights.span = span = math.gcd(*weight.groups, abi.MAX_SPAN)
        self.weights.has_zero_points = has_zero_points = weight.zero_points is not None
        self._scale_dtype = torch.uint8 if weight.element is Element.FP4 else torch.float32
        if weight.element is Element.INT4:
            self._scale_dtype = abi.supported(weight.scales.dtype)
            self.weights.scale_dtype = abi.DTYPES[self._scale_dtype]
        if weight.input_order:
            self._reorder_inputs(weight, partner)
        if input_quant:
            static = None
            if weight.input_scale is not None:
                self._static = torch.maximum(weight.input_scale, partner.input_scale).view(-1)
                static = abi.pointer("input_scales", self._static, torch.float32, self.count)
            self.weights.input_quant = abi.InputQuant(
                element=abi.ELEMENTS[input_quant.element],
                group=input_quant.group or inputs,
                power_of_two=input_quant.power_of_two,
                scale=static,
            )
        codes = (inputs + -inputs % abi.CHUNK) // weight.element.per_byte
        return codes + -(-inputs // span) * (weight.scales.itemsize + has_zero_points)

    def _reorder_inputs(self, weight: Any, partner: Any) -> None:
        if weight.input_quant:
            raise Unsupported("the cpu back end cannot both reorder inputs and round them")
        self._order = order = weight.input_order.indices.view(self.count, -1).contiguous()
        if not torch.equal(weight.input_order.indices, partner.input_order.indices):
            raise ValueError("a gate and its partner must take their inputs in one order")
        if order.min() < 0 or order.max() >= self.inputs:
            raise ValueError("an input's index is out of range")
        shape = self.count, weight.stored_columns
        self.weights.input_order = abi.pointer("input_order", order, torch.int32, *shape)

    def _pack(self, panels: Tensor, matrix: Weight, is_up: int) -> None:
        call = abi.Pack(weights=self.weights, is_up=is_up)
        call.weights.panels = panels.data_ptr()
        if isinstance(matrix, Tensor):
            source = matrix.contiguous()
            call.source = abi.rows("weight", source, self.dtype, self.outputs, self.inputs)
        else:
            columns, source = self.weights.inputs, matrix.codes.contiguous()
            width = columns // matrix.element.per_byte
            call.source = abi.rows("codes", source, torch.uint8, self.outputs, width)
            groups = torch.arange(0, columns, self.weights.span) // (matrix.group or columns)
            shape, scales = (self.outputs, len(groups)), matrix.scales[:, groups].contiguous()
            call.scales = abi.rows("scales", scales, self._scale_dtype, *shape)
            if matrix.zero_points is not None:
                zero_points = matrix.zero_points[:, groups].contiguous()
                call.zero_points = abi.rows("zero_points", zero_points, torch.uint8, *shape)
        self._library.call(call)

    def _linear(self, out: Tensor, x: Tensor, out_dtype: torch.dtype) -> abi.Linear:
        tokens = x.shape[0]
        x_rows = abi.rows("x", x, self.dtype, tokens, self.inputs)
        out_rows = abi.rows("out", out, out_dtype, tokens, self.outputs)
        return abi.Linear(
            weights=self.weights,
            tokens=tokens,
            out_dtype=abi.DTYPES[out_dtype],
            x=x_rows,
            out=out_rows,
        )

    def _interleaved_biases(self, parts: tuple[Projection, ...], padded: int) -> Tensor | None:
        if all(part.bias is None for part in parts):
            return None
        biases = torch.zeros(self.count, len(parts), padded, dtype=torch.float32)
        for index, part in enumerate(parts):
            if part.bias is not None:
                biases[:, index, : self.outputs] = part.bias
        return biases.unflatten(2, (-1, abi.PANEL)).transpose(1, 2).contiguous()
