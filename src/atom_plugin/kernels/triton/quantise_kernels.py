"""The kernel that turns rows into the codes and scales that the hardware multiplies."""

import triton
import triton.language as tl

from atom_plugin.kernels.triton.code_kernels import dynamic_scales, nearest


@triton.jit
def _packed_fp4(value, GROUPS: tl.constexpr, COLUMNS: tl.constexpr):
    """A 16,384th of a value on FP4's grid has FP4's fields among its fp16 bits."""
    bits = (value * (1 / 16384)).to(tl.float16).to(tl.uint16, bitcast=True)
    nibbles = (bits >> 12 & 8 | bits >> 9 & 7).to(tl.uint8)
    low, high = tl.split(tl.reshape(nibbles, (GROUPS, COLUMNS // 2, 2)))
    return low | high << 4


@triton.jit
def _scale_offsets(row, group, tokens, COUNT: tl.constexpr, LAYOUT: tl.constexpr):
    if LAYOUT == "BY_ROW":
        offsets = row * COUNT + group
    elif LAYOUT == "BY_GROUP":
        offsets = group * tokens + row
    else:
        tile, lane = row // 32 * (COUNT // 8) + group // 8, group % 4 * 16 + row % 16
        offsets = tile * 256 + lane * 4 + group // 4 % 2 * 2 + row // 16 % 2
    return offsets


@triton.jit(do_not_specialize=["tokens"])
def quantise(
    codes,
    scales,
    x,
    static_scale,
    tokens,
    x_stride,
    normed,
    residual,
    weight,
    normed_stride,
    residual_stride,
    eps,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    GRID: tl.constexpr,
    IS_FP4: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    GAIN: tl.constexpr,
    LAYOUT: tl.constexpr,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Some groups of one row. Given a norm's `weight`, it is a whole row, normalised first."""
    COUNT: tl.constexpr = WIDTH // GROUP
    row = tl.program_id(0).to(tl.int64)
    group, within = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS), tl.arange(0, COLUMNS)[None, :]
    feature = group[:, None] * GROUP + within
    inside = (within < GROUP) & (feature < WIDTH)
    value = tl.load(x + row * x_stride + feature, inside, other=0.0)
    if weight is not None:
        # Each result is used as it is stored, rounding included, as if the kernels were apart.
        if residual is not None:
            at = residual + row * residual_stride + feature
            earlier = tl.load(at, inside, other=0.0).to(tl.float32)
            value = (value.to(tl.float32) + earlier).to(x.dtype.element_ty)
            tl.store(at, value, inside)
        value = value.to(tl.float32)
        value *= tl.rsqrt(tl.sum(tl.sum(value * value, 1), 0) / WIDTH + eps)
        gain = tl.load(weight + feature, inside, other=0.0).to(tl.float32)
        value = (value * gain).to(x.dtype.element_ty)
        tl.store(normed + row * normed_stride + feature, value, inside)
    value = value.to(tl.float32)
    if static_scale is None:
        scale = dynamic_scales(value, GRID, IS_FP4, POWER_OF_TWO, GROUPS)
    else:
        scale = tl.load(static_scale + group * 0)
    has_nan = tl.max((value != value).to(tl.int32), 1) > 0
    value = nearest(tl.div_rn(value, tl.broadcast_to(scale[:, None], value.shape)), GRID)
    at = scales + _scale_offsets(row, group, tokens, COUNT, LAYOUT)
    # FP4 and INT8 have no NaN, so the scale carries it.
    if IS_FP4:
        byte = group[:, None] * (GROUP // 2) + tl.arange(0, COLUMNS // 2)[None, :]
        packed = _packed_fp4(value, GROUPS, COLUMNS)
        tl.store(codes + row * (WIDTH // 2) + byte, packed, byte < WIDTH // 2)
        tl.store(at, tl.where(has_nan, 255, scale.to(tl.int32, bitcast=True) >> 23), group < COUNT)
    else:
        tl.store(codes + row * WIDTH + feature, value * GAIN, inside)
        tl.store(at, tl.where(has_nan, float("nan"), scale / GAIN), group < COUNT)
