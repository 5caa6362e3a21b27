"""Quantises a rank's part of a matrix to FP8 or MXFP4, on the device that will serve it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from atom_plugin.quantised import Element, Quantised, Weight
from atom_plugin.weights.formats import Scheme

# Of a matrix, this many elements are held in fp32 at once: few enough to stay in a CPU's cache,
# and on a GPU enough to be worth each launch.
_CPU_PIECE, _GPU_PIECE = 2**18, 2**24


def quantise_part(
    whole: Weight,
    rows: slice | list[int],
    columns: slice,
    scheme: Scheme,
    dtype: torch.dtype,
    device: torch.device,
) -> Quantised:
    """Equals that part of the `whole` once quantised, so the number of ranks changes no weight.

    It reads only what shares a scale with the part. `columns` is as for `Quantised.columns`.
    """
    outputs, inputs = whole.shape[-2:]
    wanted_rows = range(outputs)[rows] if isinstance(rows, slice) else rows
    wanted_columns = range(inputs)[columns]
    stored_group = whole.group if isinstance(whole, Quantised) else None
    column_unit = math.lcm(scheme.group or inputs, stored_group or 1)
    read_rows = _widened(min(wanted_rows), max(wanted_rows) + 1, _block_rows(scheme), outputs)
    read_columns = _widened(wanted_columns.start, wanted_columns.stop, column_unit, inputs)
    source = whole[..., read_rows, :]
    source = (
        source[..., read_columns] if isinstance(source, Tensor) else source.columns(read_columns)
    )

    own_columns = _counted_from(read_columns.start, wanted_columns)
    quantised = _quantise(source, own_columns, scheme, dtype, device)
    if isinstance(wanted_rows, range):
        return quantised[..., _counted_from(read_rows.start, wanted_rows), :].to(device)
    return quantised[..., [row - read_rows.start for row in wanted_rows], :]


def _quantise(
    source: Weight, kept: slice, scheme: Scheme, dtype: torch.dtype, device: torch.device
) -> Quantised:
    """All its rows, and the `kept` columns of them."""
    *experts, outputs, inputs = source.shape
    element, width = scheme.element, kept.stop - kept.start
    groups = -(-width // (scheme.group or width))
    scale_dtype = torch.uint8 if element is Element.FP4 else torch.float32
    codes = torch.empty(
        *experts, outputs, width // element.per_byte, dtype=torch.uint8, device=device
    )
    scales = torch.empty(*experts, outputs, groups, dtype=scale_dtype, device=device)
    out = Quantised(element, codes, scales, scheme.group, dtype, scheme.input_quant)
    if device.type == "meta":
        return out
    block, elements = _block_rows(scheme), _CPU_PIECE if device.type == "cpu" else _GPU_PIECE
    step = max(1, elements // inputs // block) * block
    pairs = [(source[i], out[i]) for i in range(len(source))] if experts else [(source, out)]
    for matrix, target in pairs:
        for first in range(0, outputs, step):
            rows = slice(first, first + step)
            stored = matrix[rows].to(device)
            values = stored.float() if isinstance(stored, Tensor) else stored.dense()
            piece = _encode(values, scheme, dtype).columns(kept)
            target.codes[rows], target.scales[rows] = piece.codes, piece.scales
    return out


def _encode(values: Tensor, scheme: Scheme, dtype: torch.dtype) -> Quantised:
    """Rounds fp32 [outputs, inputs] to the nearest codes, by the rule of the scheme's inputs."""
    assert scheme.input_quant
    (outputs, inputs), element = values.shape, scheme.element
    block, group = _block_rows(scheme), scheme.group or inputs
    padded = F.pad(values, (0, -inputs % group, 0, -outputs % block))
    tiles = padded.unflatten(1, (-1, group)).unflatten(0, (-1, block))
    peaks = tiles.abs().amax((1, 3), keepdim=True)
    # A weight that is not finite must spoil its outputs, as it would in 16 bits.
    scales = scheme.input_quant.scales_for(peaks).where(peaks.isfinite(), torch.nan)
    scaled = (tiles / scales).reshape(padded.shape)[:outputs, :inputs]
    scales = scales.expand(-1, block, -1, -1).reshape(len(padded), -1)[:outputs]
    if element is Element.FP4:
        # A 64th of an FP4 value has that value's bits among FP8's.
        bits = _fp8_bits(element.nearest(scaled) / 64)
        nibbles = (bits >> 2) & 7 | (bits >> 4) & 8
        codes = nibbles[:, ::2] | nibbles[:, 1::2] << 4
        scales = (scales.view(torch.int32) >> 23).to(torch.uint8)
    else:
        codes = _fp8_bits(scaled.clamp(element.lowest, element.highest))
    return Quantised(element, codes, scales, scheme.group, dtype)


def _fp8_bits(values: Tensor) -> Tensor:
    return values.to(torch.float8_e4m3fn).view(torch.uint8)


def _block_rows(scheme: Scheme) -> int:
    (rows,) = scheme.rows
    assert rows
    return rows


def _widened(start: int, stop: int, unit: int, total: int) -> slice:
    return slice(start - start % unit, min(stop + -stop % unit, total))


def _counted_from(first: int, indices: range) -> slice:
    return slice(indices.start - first, indices.stop - first, indices.step)
