"""Kernels that work on rows of activations: norms, gates, rotations and projections."""

import triton
import triton.language as tl

from atom_plugin.kernels.triton.code_kernels import multiply


@triton.jit
def fast_soft_cap(x, CAP: tl.constexpr):
    """CAP * tanh(x / CAP), to within about CAP * 1e-7 however small x is."""
    return CAP - 2 * CAP / (1 + tl.exp(x * (2 / CAP)))


@triton.jit
def soft_cap(x, CAP: tl.constexpr):
    """As exact as fp32. Near zero the exponential would cancel, so a series takes over."""
    z = x * (1 / CAP)
    squared = z * z
    series = (((62 / 2835 * squared - 17 / 315) * squared + 2 / 15) * squared - 1 / 3) * squared + 1
    return tl.where(squared < 0.09, x * series, fast_soft_cap(x, CAP))


@triton.jit(do_not_specialize=["tokens"])
def add_norm(
    out,
    x,
    residual,
    weight,
    bias,
    tokens,
    out_stride,
    x_stride,
    residual_stride,
    eps,
    WEIGHT_OFFSET: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A token's row has HEADS parts of WIDTH features, each normalised by itself."""
    part = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    row, feature = (part // HEADS).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    column, inside = part % HEADS * WIDTH + feature, (row < tokens) & (feature < WIDTH)
    value = tl.load(x + row * x_stride + column, inside, other=0.0).to(tl.float32)
    if residual is not None:
        at = residual + row * residual_stride + column
        # What is normalised is the sum as it is stored, rounding included.
        stored = (value + tl.load(at, inside, other=0.0).to(tl.float32)).to(x.dtype.element_ty)
        tl.store(at, stored, inside)
        value = stored.to(tl.float32)
    if bias is not None:
        value = tl.where(inside, value - (tl.sum(value, 1) / WIDTH)[:, None], 0.0)
    scale = tl.rsqrt(tl.sum(value * value, 1) / WIDTH + eps)[:, None]
    gain = tl.load(weight + feature, feature < WIDTH).to(tl.float32)
    if WEIGHT_OFFSET != 0:
        gain += WEIGHT_OFFSET
    value = value * scale * gain
    if bias is not None:
        value += tl.load(bias + feature, feature < WIDTH).to(tl.float32)
    tl.store(out + row * out_stride + column, value, inside)


@triton.jit(do_not_specialize=["tokens"])
def gate_and_mul(
    out,
    both,
    tokens,
    out_stride,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """`both` is dense [tokens, 2 * WIDTH]: the gate, then what it gates."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < tokens) & (column < WIDTH)
    at = both + row * (2 * WIDTH) + column
    gate, up = tl.load(at, inside).to(tl.float32), tl.load(at + WIDTH, inside).to(tl.float32)
    steepness = SLOPE
    if CUBIC != 0:
        steepness = SLOPE + CUBIC * gate * gate
    tl.store(out + row * out_stride + column, gate / (1 + tl.exp(-steepness * gate)) * up, inside)


@triton.jit
def _finished(total, bias, read, scale, SOFT_CAP: tl.constexpr):
    if bias is not None:
        total += tl.load(bias + read).to(tl.float32)[None, :]
    total *= scale
    if SOFT_CAP is not None:
        total = soft_cap(total, SOFT_CAP)
    return total


@triton.jit(do_not_specialize=["tokens"])
def project(
    out,
    partials,
    x,
    bias,
    tokens,
    out_stride,
    x_stride,
    scale,
    matrix,
    scales,
    zero_points,
    SOFT_CAP: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """For quantised weights, and for logits, which torch would round to 16 bits.

    Given `partials`, of [tokens, splits, OUTPUTS], the grid's last axis splits the inputs.
    """
    # Rows vary fastest, so that programs which share a part of the matrix run together.
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    # Past an end, the last row or column is read again: masked loads cost registers.
    source, read = x + tl.minimum(row, tokens - 1) * x_stride, tl.minimum(column, OUTPUTS - 1)
    if partials is None:
        span = 0, INPUTS
    else:
        split, splits, steps = tl.program_id(2), tl.num_programs(2), (INPUTS + DEPTH - 1) // DEPTH
        span = split * steps // splits * DEPTH, (split + 1) * steps // splits * DEPTH
    total = multiply(
        source,
        matrix,
        scales,
        zero_points,
        read,
        span,
        INPUTS,
        ELEMENT,
        GROUP,
        ROWS,
        COLUMNS,
        DEPTH,
    )
    inside = (row < tokens) & (column < OUTPUTS)[None, :]
    if partials is None:
        total = _finished(total, bias, read, scale, SOFT_CAP)
        tl.store(out + row * out_stride + column[None, :], total, inside)
    else:
        tl.store(partials + (row * splits + split) * OUTPUTS + column[None, :], total, inside)


@triton.jit(do_not_specialize=["splits"])
def sum_splits(
    out,
    partials,
    bias,
    splits,
    out_stride,
    scale,
    SOFT_CAP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Ends a `project` whose inputs were split. Atomic sums would differ from run to run."""
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, MOST_SPLITS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (column < OUTPUTS)[None, :]
    at = partials + (row * splits + split) * OUTPUTS + column[None, :]
    total = tl.sum(tl.load(at, inside & (split < splits), other=0.0), 0, keep_dims=True)
    total = _finished(total, bias, tl.minimum(column, OUTPUTS - 1), scale, SOFT_CAP)
    tl.store(out + row * out_stride + column[None, :], total, inside)


@triton.jit
def sigmoid_gate(
    x, gate, x_stride, gate_stride, GATES: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(
        0, COLUMNS
    )
    at, inside = x + token * x_stride + column, column < WIDTH
    opening = tl.load(gate + token * gate_stride + column % GATES, inside, other=0.0).to(tl.float32)
    gated = tl.load(at, inside, other=0.0).to(tl.float32) * tl.sigmoid(opening)
    tl.store(at, gated.to(x.dtype.element_ty), inside)


@triton.jit
def rotate_by_axis(
    x,
    x_stride,
    positions,
    positions_stride,
    cos_sin,
    axes,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    axis = tl.load(axes + pair, pair < PAIRS, other=0)
    angle = cos_sin + tl.load(positions + token * positions_stride + axis) * (2 * PAIRS) + pair
    cos, sin = tl.load(angle, pair < PAIRS), tl.load(angle + PAIRS, pair < PAIRS)
    at, inside = x + token * x_stride + head * HEAD_DIM + pair, (head < HEADS) & (pair < PAIRS)
    a, b = tl.load(at, inside).to(tl.float32), tl.load(at + PAIRS, inside).to(tl.float32)
    tl.store(at, (a * cos - b * sin).to(x.dtype.element_ty), inside)
    tl.store(at + PAIRS, (b * cos + a * sin).to(x.dtype.element_ty), inside)
