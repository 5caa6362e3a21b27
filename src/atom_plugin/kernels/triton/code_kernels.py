"""Kernels on quantised elements. ELEMENT is the name of one, or None for plain floats.

Codes are read with integer arithmetic, so every GPU reads OCP's FP8 and MXFP4 alike, whichever
FP8 it has in hardware: gfx942's has another bias.
"""

import triton
import triton.language as tl


@triton.jit
def _from_fp16_bits(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def decode_fp8(codes):
    """Moved into an fp16, its bits mean a 256th of its value, even if it is subnormal."""
    codes = codes.to(tl.uint16)
    bits = (codes & 0x80) << 8 | (codes & 0x7F) << 7
    return _from_fp16_bits(tl.where((codes & 0x7F) == 0x7F, 0x7E00, bits)) * 256


@triton.jit
def _decode_fp4(nibbles):
    return _from_fp16_bits((nibbles & 8) << 12 | (nibbles & 7) << 9) * 16384


@triton.jit
def _load_int4(matrix, read, depth, INPUTS: tl.constexpr, DEPTH: tl.constexpr):
    """The unsigned codes of DEPTH inputs, as [DEPTH, outputs]."""
    byte = (depth // 2 + tl.arange(0, DEPTH // 2))[None, :]
    at = matrix + read[:, None] * (INPUTS // 2) + byte
    both = tl.load(at) if INPUTS % DEPTH == 0 else tl.load(at, byte < INPUTS // 2, other=0)
    return tl.trans(tl.interleave(both & 15, both >> 4))


@triton.jit
def _exponent_of(x, CARRY: tl.constexpr):
    bits = (tl.abs(x).to(tl.int32, bitcast=True) + CARRY) & 0x7F800000
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def nearest(x, GRID: tl.constexpr):
    """GRID is an `Element`'s value. NaN stays NaN."""
    x = tl.where(x > GRID[1], GRID[1], tl.where(x < GRID[0], GRID[0], x))
    rounder = tl.maximum(_exponent_of(x, 0), GRID[2]) * (GRID[3] * 12582912.0)  # 1.5 * 2^23
    return (x + rounder) - rounder


@triton.jit
def encode_fp8(x):
    size = nearest(tl.abs(x), (-448.0, 448.0, 0.015625, 0.125))
    bits = (size * 0.00390625).to(tl.float16).to(tl.uint16, bitcast=True) >> 7
    return tl.where(x != x, 0x7F, bits | tl.where(x < 0, 0x80, 0)).to(tl.uint8)


@triton.jit
def multiply(
    source,
    matrix,
    scales,
    zero_points,
    read,
    span,
    INPUTS: tl.constexpr,
    ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """The rows that start at [ROWS, 1] `source`, times the [COLUMNS] rows `read` of a matrix.

    It sums over the inputs of `span`, which starts at a multiple of DEPTH.
    """
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for depth in range(span[0], span[1], DEPTH):
        feature = depth + tl.arange(0, DEPTH)
        across, down = feature[None, :], feature[:, None]
        if INPUTS % DEPTH == 0:
            a = tl.load(source + across)
        else:
            a = tl.load(source + across, across < INPUTS, other=0.0)
        if ELEMENT == "FP4":
            byte = (depth // 2 + tl.arange(0, DEPTH // 2))[None, :]
            both = tl.load(matrix + read[:, None] * (INPUTS // 2) + byte).to(tl.uint16)
            b = tl.trans(tl.interleave(_decode_fp4(both), _decode_fp4(both >> 4)))
        elif ELEMENT == "INT4":
            b = _load_int4(matrix, read, depth, INPUTS, DEPTH)
        elif INPUTS % DEPTH == 0:
            b = tl.load(matrix + read[None, :] * INPUTS + down)
        else:
            b = tl.load(matrix + read[None, :] * INPUTS + down, down < INPUTS, other=0.0)
        if ELEMENT is None:
            total = tl.dot(a, b, total, input_precision="ieee")
        else:
            group = read * ((INPUTS + GROUP - 1) // GROUP) + depth // GROUP
            scale = tl.load(scales + group)
            if ELEMENT == "FP8":
                b = decode_fp8(b)
            elif ELEMENT == "INT8":
                b = b.to(tl.int8, bitcast=True).to(tl.float32)
            elif ELEMENT == "INT4":  # a code less its zero point is exact in 16 bits
                zero = 8.0
                if zero_points is not None:
                    zero = tl.load(zero_points + group).to(tl.float32)[None, :]
                b, scale = b.to(tl.float32) - zero, scale.to(tl.float32)
            else:  # 0 is a subnormal, and 255 is NaN
                odd = tl.where((scale == 0) | (scale == 255), 1 << 22, 0)
                scale = (scale.to(tl.int32) << 23 | odd).to(tl.float32, bitcast=True)
            total += tl.dot(a, b.to(a.dtype), input_precision="ieee") * scale[None, :]
    return total


@triton.jit
def dynamic_scales(
    value,
    GRID: tl.constexpr,
    IS_FP4: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """One for each row of `value`, as `InputQuant` sets them."""
    scale = tl.max(tl.abs(value), 1)
    if IS_FP4:
        scale = _exponent_of(scale, 1 << 21) * 0.25
    else:
        scale = tl.div_rn(scale, tl.full((GROUPS,), (GRID[1] - GRID[0]) / 2, tl.float32))
    if POWER_OF_TWO:
        scale = _exponent_of(scale, (1 << 23) - 1)
    return tl.maximum(scale, tl.full((GROUPS,), 1.1754943508222875e-38, tl.float32))


@triton.jit
def round_rows(
    out,
    x,
    static_scales,
    experts,
    out_stride,
    x_stride,
    COPIES: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    GRID: tl.constexpr,
    IS_FP4: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """`InputQuant.apply`, for some groups of one row of `out`, which has COPIES for each of x's."""
    row = tl.program_id(0).to(tl.int64)
    group, within = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS), tl.arange(0, COLUMNS)[None, :]
    feature = group[:, None] * GROUP + within
    inside = (within < GROUP) & (feature < WIDTH)
    value = tl.load(x + row // COPIES * x_stride + feature, inside, other=0.0).to(tl.float32)
    if static_scales is not None:
        if experts is not None:
            static_scales += tl.load(experts + row)
        scale = tl.load(static_scales + group * 0)
    else:
        scale = dynamic_scales(value, GRID, IS_FP4, POWER_OF_TWO, GROUPS)
    value = nearest(tl.div_rn(value, tl.broadcast_to(scale[:, None], value.shape)), GRID)
    tl.store(out + row * out_stride + feature, value * scale[:, None], inside)


@triton.jit
def reorder_rows(
    out,
    x,
    orders,
    experts,
    x_stride,
    COPIES: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Some of one row of the dense `out`, which has COPIES for each of x's, in a matrix's order."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if experts is not None:
        orders += tl.load(experts + row).to(tl.int64) * WIDTH
    feature = tl.load(orders + column, column < WIDTH, other=0)
    value = tl.load(x + row // COPIES * x_stride + feature)
    tl.store(out + row * WIDTH + column, value, column < WIDTH)
