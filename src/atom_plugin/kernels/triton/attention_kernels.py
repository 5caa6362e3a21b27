"""Kernels over the paged KV cache. Strides of a cache are (block, head, offset in the block).

With a PACK, each head of a block is shuffled as AITER's assembly wants it: keys as
[HEAD_DIM / PACK, BLOCK_SIZE, PACK], and values as [BLOCK_SIZE / PACK, HEAD_DIM, PACK].
"""

import triton
import triton.language as tl

from atom_plugin.kernels.triton.code_kernels import decode_fp8, encode_fp8
from atom_plugin.kernels.triton.dense_kernels import fast_soft_cap, soft_cap

# Stands for -inf as a running maximum, where -inf minus -inf would give NaN.
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def in_key(feature, BLOCK_SIZE: tl.constexpr, PACK: tl.constexpr):
    """How far a feature is from the start of its key."""
    if PACK is not None:
        feature = feature // PACK * (BLOCK_SIZE * PACK) + feature % PACK
    return feature


@triton.jit
def in_value(offset, feature, stride, HEAD_DIM: tl.constexpr, PACK: tl.constexpr):
    """How far a feature of a value is from the start of its head of the block."""
    if PACK is None:
        place = offset * stride + feature
    else:
        place = (offset // PACK * HEAD_DIM + feature) * PACK + offset % PACK
    return place


@triton.jit
def write(target, x, scale, inside, FP8_NAN: tl.constexpr):
    if target.dtype.element_ty == tl.uint8:
        x = encode_fp8(tl.div_rn(x.to(tl.float32), tl.full(x.shape, 1.0, tl.float32) * scale))
        # Without minus zero, gfx942's own FP8 reads the same bytes as half their value.
        x = tl.where(x == 0x7F, FP8_NAN, tl.where(x == 0x80, 0, x)).to(tl.uint8)
    tl.store(target, x, inside)


@triton.jit
def _rotate(
    target,
    source,
    angles,
    live,
    scale,
    HALF: tl.constexpr,
    HALF_COLUMNS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PACK: tl.constexpr,
    FP8_NAN: tl.constexpr,
):
    pair = tl.arange(0, HALF_COLUMNS)[None, :]
    inside = live & (pair < HALF)
    cos, sin = tl.load(angles + pair, inside), tl.load(angles + HALF + pair, inside)
    a = tl.load(source + pair, inside).to(tl.float32)
    b = tl.load(source + HALF + pair, inside).to(tl.float32)
    a, b = (a * cos - b * sin).to(source.dtype.element_ty), (b * cos + a * sin).to(
        source.dtype.element_ty
    )
    write(target + in_key(pair, BLOCK_SIZE, PACK), a, scale, inside, FP8_NAN)
    write(target + in_key(HALF + pair, BLOCK_SIZE, PACK), b, scale, inside, FP8_NAN)


@triton.jit(do_not_specialize=["tokens", "kv_programs"])
def rotate_and_cache(
    q,
    k,
    v,
    cos_sin,
    keys,
    values,
    positions,
    slots,
    tokens,
    kv_programs,
    q_stride,
    k_stride,
    v_stride,
    key_strides,
    value_strides,
    key_scale,
    value_scale,
    LATENT: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PACK: tl.constexpr,
    FP8_NAN: tl.constexpr,
    HALF: tl.constexpr,
    HALF_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A row is one head of one token. The first programs take k and v, and the rest q."""
    program = tl.program_id(0)
    if program < kv_programs:
        row = (program * ROWS + tl.arange(0, ROWS))[:, None]
        token, head = (row // KV_HEADS).to(tl.int64), (row % KV_HEADS).to(tl.int64)
        slot = tl.load(slots + token, token < tokens, other=-1)
        live = slot >= 0
        block, offset = slot // BLOCK_SIZE, slot % BLOCK_SIZE
        feature = tl.arange(0, COLUMNS)[None, :]
        inside = live & (feature < HEAD_DIM)
        key_from = k + token * k_stride + head * HEAD_DIM
        key_to = keys + block * key_strides[0] + head * key_strides[1]
        value_to = values + block * value_strides[0] + head * value_strides[1]
        key_to += offset * (key_strides[2] if PACK is None else PACK)
        value_to = value_to + in_value(offset, feature, value_strides[2], HEAD_DIM, PACK)
        if cos_sin is not None:
            angles = cos_sin + tl.load(positions + token, live, other=0) * (2 * HALF)
            turned_to, turned_from = key_to + LATENT, key_from + LATENT
            _rotate(
                turned_to,
                turned_from,
                angles,
                live,
                key_scale,
                HALF,
                HALF_COLUMNS,
                BLOCK_SIZE,
                PACK,
                FP8_NAN,
            )
        if 2 * HALF < HEAD_DIM:
            unturned = inside & ((feature < LATENT) | (feature >= LATENT + 2 * HALF))
            key = tl.load(key_from + feature, unturned)
            write(key_to + in_key(feature, BLOCK_SIZE, PACK), key, key_scale, unturned, FP8_NAN)
        if v is not None:
            value = tl.load(v + token * v_stride + head * HEAD_DIM + feature, inside)
            write(value_to, value, value_scale, inside, FP8_NAN)
    elif cos_sin is not None:
        row = ((program - kv_programs) * ROWS + tl.arange(0, ROWS))[:, None]
        token = (row // HEADS).to(tl.int64)
        live = tl.load(slots + token, token < tokens, other=-1) >= 0
        query = q + token * q_stride + row % HEADS * HEAD_DIM + LATENT
        angles = cos_sin + tl.load(positions + token, live, other=0) * (2 * HALF)
        _rotate(query, query, angles, live, 1.0, HALF, HALF_COLUMNS, BLOCK_SIZE, None, FP8_NAN)


@triton.jit
def load_heads(starts, DTYPE: tl.constexpr, HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr):
    feature = tl.arange(0, COLUMNS)[None, :]
    if HEAD_DIM == COLUMNS:
        heads = tl.load(starts[:, None] + feature)
    else:
        heads = tl.load(starts[:, None] + feature, feature < HEAD_DIM, other=0.0)
    if starts.dtype.element_ty == tl.uint8:
        heads = decode_fp8(heads).to(DTYPE)
    return heads


@triton.jit
def _load_shuffled(
    start,
    end,
    blocks,
    keys,
    values,
    key_strides,
    value_strides,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PACK: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Whole packs, which load as vectors. `start` is a multiple of KEYS."""
    at, feature = start + tl.arange(0, KEYS), tl.arange(0, HEAD_DIM)[:, None]
    block = tl.load(blocks + tl.minimum(at // BLOCK_SIZE, (end - 1) // BLOCK_SIZE)).to(tl.int64)
    offset = tl.arange(0, KEYS) % BLOCK_SIZE
    key_at = block * key_strides[0] + offset * PACK
    key = tl.load(keys + key_at[None, :] + in_key(feature, BLOCK_SIZE, PACK))
    value_at = block * value_strides[0] + offset // PACK * (HEAD_DIM * PACK) + offset % PACK
    value_at = tl.max_contiguous(tl.multiple_of(value_at, PACK), PACK)
    value = tl.load(values + value_at[None, :] + feature * PACK)
    # A weight of zero would not cancel a NaN that the block's last owner left.
    return key, tl.trans(tl.where((at < end)[None, :], value, 0.0))


@triton.jit
def _attend(
    query,
    sink,
    position,
    first,
    end,
    blocks,
    keys,
    values,
    key_strides,
    value_strides,
    scale,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PACK: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Online softmax, in base 2, over keys [first, end). Nothing outside that range counts.

    Returns the weighted sum of the values, the sum of the weights, and the score of weight 1.
    """
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    mass = tl.full((ROWS,), 0.0, tl.float32)
    peak = tl.full((ROWS,), _LOWEST, tl.float32)
    if sink is not None:  # a first score for each row, which takes weight and has no value
        peak = tl.maximum(peak, sink)
        mass = tl.exp2(sink - peak)
    for start in range(first, end, KEYS):
        at = start + tl.arange(0, KEYS)
        if PACK is None:
            # Past the end, the last key is read again: masks on these loads would spill registers.
            read = tl.minimum(at, end - 1).to(tl.uint32)
            block = tl.load(blocks + read // BLOCK_SIZE).to(tl.int64)
            offset = (read % BLOCK_SIZE).to(tl.int64)
            key_at = block * key_strides[0] + offset * key_strides[2]
            key = tl.trans(load_heads(keys + key_at, query.dtype, HEAD_DIM, COLUMNS))
            value_at = block * value_strides[0] + offset * value_strides[2]
            value = load_heads(values + value_at, query.dtype, HEAD_DIM, COLUMNS)
        else:
            key, value = _load_shuffled(
                start,
                end,
                blocks,
                keys,
                values,
                key_strides,
                value_strides,
                HEAD_DIM,
                BLOCK_SIZE,
                PACK,
                KEYS,
            )
        if CAUSAL:
            seen = at[None, :] <= position[:, None]
            if WINDOW is not None:
                seen = seen & (at[None, :] > position[:, None] - WINDOW)
        else:
            seen = at[None, :] < end
        score = tl.dot(query, key, input_precision="ieee") * scale
        if SOFT_CAP is not None:
            if query.dtype == tl.float32:
                score = soft_cap(score, SOFT_CAP)
            else:  # The series would spill registers, for digits that 16-bit weights lose.
                score = fast_soft_cap(score, SOFT_CAP)
        score = tl.where(seen, score, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1))
        weight, fade = tl.exp2(score - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = tl.dot(weight.to(value.dtype), value, total * fade[:, None], input_precision="ieee")
        mass = mass * fade + tl.sum(weight, 1)
        peak = new_peak
    return total, mass, peak


@triton.jit(do_not_specialize=["sequences", "decode_width"])
def prefill(
    out,
    q,
    keys,
    values,
    sinks,
    query_start,
    seq_lens,
    block_table,
    sequences,
    decode_width,
    out_stride,
    q_stride,
    table_stride,
    key_strides,
    value_strides,
    scale,
    value_scale,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PACK: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Sequences of more than `decode_width` tokens. A row is a token under a head of a KV group.

    Sequence s owns the tiles from `query_start[s] * GROUP // ROWS + s` on. That is always enough,
    and lets the grid be sized without reading the batch.
    """
    # A prompt's last tiles see the most keys, so they start first.
    tile, kv_head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1).to(tl.int64)
    sequence, beyond = tile * 0, sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        reached = tl.load(query_start + middle) * GROUP // ROWS + middle <= tile
        sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
    start = tl.load(query_start + sequence)
    count = tl.load(query_start + sequence + 1) - start
    first_row = (tile - start * GROUP // ROWS - sequence) * ROWS
    if (count > decode_width) & (first_row < count * GROUP):
        cached = tl.load(seq_lens + sequence) - count
        row, feature = first_row + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
        inside = (row < count * GROUP)[:, None] & (feature < HEAD_DIM)
        token = (start + row // GROUP).to(tl.int64)[:, None]
        column = (kv_head * GROUP + row % GROUP)[:, None] * HEAD_DIM + feature
        first = cached * 0
        if WINDOW is not None:
            first = tl.maximum(0, cached + first_row // GROUP - WINDOW + 1)
        sink = None
        if sinks is not None:
            sink = tl.load(sinks + kv_head * GROUP + row % GROUP)
        total, mass, _ = _attend(
            tl.load(q + token * q_stride + column, inside, other=0.0),
            sink,
            cached + row // GROUP,
            first,
            cached + tl.minimum(count, (first_row + ROWS - 1) // GROUP + 1),
            block_table + sequence.to(tl.int64) * table_stride,
            keys + kv_head * key_strides[1],
            values + kv_head * value_strides[1],
            key_strides,
            value_strides,
            scale,
            HEAD_DIM,
            BLOCK_SIZE,
            PACK,
            WINDOW,
            SOFT_CAP,
            True,
            ROWS,
            KEYS,
            COLUMNS,
        )
        tl.store(out + token * out_stride + column, total * (value_scale / mass)[:, None], inside)


@triton.jit(do_not_specialize=["decode_width"])
def decode(
    out,
    q,
    keys,
    values,
    sinks,
    query_start,
    seq_lens,
    block_table,
    partials,
    log_masses,
    decode_width,
    out_stride,
    q_stride,
    table_stride,
    key_strides,
    value_strides,
    scale,
    value_scale,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PACK: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    DRAFTS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Sequences of one token, or with DRAFTS of up to `decode_width`. Rows are as in `prefill`.

    Given `partials`, the grid's last axis splits the keys, and `merge` has to follow.
    """
    width = decode_width if DRAFTS else 1
    tiles = (width * GROUP + ROWS - 1) // ROWS
    sequence, kv_head = tl.program_id(0) // tiles, tl.program_id(1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    start = tl.load(query_start + sequence)
    count, first_row = tl.load(query_start + sequence + 1) - start, tl.program_id(0) % tiles * ROWS
    if (count <= width) & (first_row < count * GROUP):
        length = tl.load(seq_lens + sequence)
        first = length * 0
        if WINDOW is not None:
            first = tl.maximum(0, length - count + 1 - WINDOW)
        share = (length - first + splits * KEYS - 1) // (splits * KEYS) * KEYS
        first += split * share
        row, feature = first_row + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
        live, head = row < count * GROUP, kv_head * GROUP + row % GROUP
        inside = live[:, None] & (feature < HEAD_DIM)
        token = (start + row // GROUP).to(tl.int64)[:, None]
        column = head[:, None] * HEAD_DIM + feature
        sink = None
        if sinks is not None:
            sink = tl.load(sinks + head, live & (split == 0), other=-float("inf"))
        total, mass, peak = _attend(
            tl.load(q + token * q_stride + column, inside, other=0.0),
            sink,
            length - count + row // GROUP,
            first,
            tl.minimum(length, first + share),
            block_table + sequence.to(tl.int64) * table_stride,
            keys + kv_head.to(tl.int64) * key_strides[1],
            values + kv_head.to(tl.int64) * value_strides[1],
            key_strides,
            value_strides,
            scale,
            HEAD_DIM,
            BLOCK_SIZE,
            PACK,
            WINDOW,
            SOFT_CAP,
            DRAFTS,
            ROWS,
            KEYS,
            COLUMNS,
        )
        mass = tl.where(mass == 0, 1.0, mass)  # a split with no keys, whose peak gives it no weight
        total *= value_scale
        if partials is None:
            tl.store(out + token * out_stride + column, total / mass[:, None], inside)
        else:
            place = sequence * width + row // GROUP
            part = (place * tl.num_programs(1) * GROUP + head) * splits + split
            tl.store(partials + part[:, None] * HEAD_DIM + feature, total / mass[:, None], inside)
            tl.store(log_masses + part, peak + tl.log2(mass), live)


@triton.jit(do_not_specialize=["decode_width", "splits"])
def merge(
    out,
    partials,
    log_masses,
    query_start,
    decode_width,
    splits,
    out_stride,
    HEAD_DIM: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Join the splits that `decode` left for one head of one token."""
    place, head = tl.program_id(0), tl.program_id(1)
    sequence, offset = place // decode_width, place % decode_width
    start = tl.load(query_start + sequence).to(tl.int64)
    token, count = start + offset, tl.load(query_start + sequence + 1) - start
    if (count <= decode_width) & (offset < count):
        split = tl.arange(0, MOST_SPLITS)
        feature = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
        part = (place * tl.num_programs(1) + head) * splits + split
        log_mass = tl.load(log_masses + part, split < splits, other=_LOWEST)
        weight = tl.exp2(log_mass - tl.max(log_mass, 0))
        partial = tl.load(
            partials + part[:, None] * HEAD_DIM + feature[None, :],
            (split < splits)[:, None] & (feature < HEAD_DIM)[None, :],
            other=0.0,
        )
        merged = tl.sum(partial * weight[:, None], 0) / tl.sum(weight, 0)
        tl.store(out + token * out_stride + head * HEAD_DIM + feature, merged, feature < HEAD_DIM)
