"""Finds and checks the codes and scales of a matrix in FP8, INT8 or MXFP4."""

import math

import torch
from torch import Tensor

from atom_plugin.errors import CheckpointError
from atom_plugin.quantised import Element, Quantised
from atom_plugin.weights.checkpoint import FLOATS, Checkpoint
from atom_plugin.weights.formats import Scheme

_CODES = {Element.FP8: ("F8_E4M3",), Element.INT8: ("I8",), Element.FP4: ("U8",)}


def stored_as(checkpoint: Checkpoint, name: str) -> str:
    return checkpoint.either(name, f"{name}_blocks", f"{name}_packed")


def view_scaled(
    checkpoint: Checkpoint, name: str, scheme: Scheme, shape: tuple[int, ...]
) -> Quantised:
    codes, scales = _codes(checkpoint, name, scheme, shape), _scales(
        checkpoint, name, scheme, shape
    )
    static = None
    if scheme.static:
        module = f"{name.removesuffix('.weight')}{'.' if name.endswith('.weight') else '_'}"
        found = checkpoint.either(f"{module}input_scale", f"{module}activation_scale")
        static = read_scale(checkpoint, found, (*shape[:-2], 1, 1), divides=True).expand(
            *shape[:-1], 1
        )
    dtype = checkpoint.dtype
    return Quantised(scheme.element, codes, scales, scheme.group, dtype, scheme.input_quant, static)


def _codes(checkpoint: Checkpoint, name: str, scheme: Scheme, shape: tuple[int, ...]) -> Tensor:
    (*outer, inputs), stored, view = shape, stored_as(checkpoint, name), checkpoint.view
    if scheme.element is Element.FP4 and inputs % 32:
        raise CheckpointError(f"tensor {stored} has {inputs} inputs, not whole groups of 32")
    if stored.endswith("_blocks"):
        return view(stored, *outer, inputs // 32, 16, dtypes=["U8"]).flatten(-2)
    if stored.endswith("_packed"):  # four to a word, each with 128 added
        view(f"{name}_shape", len(shape), dtypes=["I32", "I64"])
        words = view(stored, *outer, -(-inputs // 4), dtypes=["I32"])
        return words.view(torch.uint8)[..., :inputs] ^ 0x80
    width = inputs // scheme.element.per_byte
    return view(name, *outer, width, dtypes=_CODES[scheme.element]).view(torch.uint8)


def _scales(checkpoint: Checkpoint, name: str, scheme: Scheme, shape: tuple[int, ...]) -> Tensor:
    *outer, outputs, inputs = shape
    spellings = f"{name}_scale", f"{name}_scale_inv", f"{name}_scales"
    found, groups = checkpoint.either(*spellings), -(-inputs // (scheme.group or inputs))
    if found not in checkpoint:
        raise CheckpointError(
            f"{name} is quantised, but the checkpoint lacks {' or '.join(spellings)}"
        )
    if scheme.element is Element.FP4:
        stored = checkpoint.view(found, *outer, outputs, groups, dtypes=["U8", "F8_E8M0"])
        return stored.view(torch.uint8)
    grids = {
        rows or outputs: (*outer, -(-outputs // (rows or outputs)), groups) for rows in scheme.rows
    }
    size = checkpoint.stored(found).elements
    rows = next((rows for rows, grid in grids.items() if math.prod(grid) == size), max(grids))
    scales = read_scale(checkpoint, found, grids[rows])
    return (
        scales[..., None, :]
        .expand(*grids[rows][:-1], rows, groups)
        .flatten(-3, -2)[..., :outputs, :]
    )


def read_scale(
    checkpoint: Checkpoint, name: str, shape: tuple[int, ...], divides: bool = False
) -> Tensor:
    """In fp32. Formats differ in which dimensions of 1 they store."""
    stored = checkpoint.stored(name).shape
    fits = [n for n in stored if n != 1] == [n for n in shape if n != 1]
    view = checkpoint.view(name, *(stored if fits else shape), dtypes=[*FLOATS, "F8_E8M0"])
    scales = view.float().reshape(shape)
    if not scales.is_meta and not (scales.isfinite() & (scales > 0 if divides else True)).all():
        raise CheckpointError(f"tensor {name} holds a scale that cannot be used: {scales.min()}")
    return scales
