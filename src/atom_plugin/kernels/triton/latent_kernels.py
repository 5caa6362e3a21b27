"""Latent attention and its indexer. A program serves one token, and its rows are heads.

`step` is the plan's (query_start, seq_lens, block_table, the table's stride).
"""

import triton
import triton.language as tl

from atom_plugin.kernels.triton.attention_kernels import load_heads

_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _locate(token, step, sequences):
    """The token's sequence and its blocks, and how many keys it sees: 0 if it is padding."""
    query_start, seq_lens, block_table, table_stride = step
    sequence, beyond = token * 0, token * 0 + sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        reached = tl.load(query_start + middle) <= token
        sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
    end = tl.load(query_start + sequence + 1)
    seen = tl.where(token < end, tl.load(seq_lens + sequence) - (end - token) + 1, 0)
    return sequence, block_table + sequence.to(tl.int64) * table_stride, seen


@triton.jit
def _key_rows(keys, key_strides, blocks, position, BLOCK_SIZE: tl.constexpr):
    position = position.to(tl.uint32)
    block = tl.load(blocks + position // BLOCK_SIZE).to(tl.int64)
    return keys + block * key_strides[0] + (position % BLOCK_SIZE).to(tl.int64) * key_strides[2]


@triton.jit(do_not_specialize=["sequences"])
def attend_latent(
    out,
    q,
    keys,
    selected,
    step,
    sequences,
    out_stride,
    q_stride,
    selected_stride,
    key_strides,
    scale,
    value_scale,
    partials,
    log_masses,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    REST: tl.constexpr,
    TOP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    LATENT_COLUMNS: tl.constexpr,
    REST_COLUMNS: tl.constexpr,
):
    """Online softmax, in base 2. Given `partials`, the grid's last axis splits the keys."""
    DTYPE: tl.constexpr = q.dtype.element_ty
    token, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    sequence, blocks, seen = _locate(token, step, sequences)
    if seen > 0:
        if selected is not None:
            seen = tl.minimum(seen, TOP)
        share = (seen + splits * KEYS - 1) // (splits * KEYS) * KEYS
        end, row = tl.minimum(seen, (split + 1) * share), token.to(tl.int64)
        head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
        query = q + row * q_stride + tl.minimum(head, HEADS - 1) * (LATENT + REST)
        latent_query = load_heads(query, DTYPE, LATENT, LATENT_COLUMNS)
        rest_query = load_heads(query + LATENT, DTYPE, REST, REST_COLUMNS)
        total = tl.full((ROWS, LATENT_COLUMNS), 0.0, tl.float32)
        mass, peak = tl.full((ROWS,), 0.0, tl.float32), tl.full((ROWS,), _LOWEST, tl.float32)
        for start in range(split * share, end, KEYS):
            at = start + tl.arange(0, KEYS)
            position = tl.minimum(at, end - 1)
            if selected is not None:
                position = tl.load(selected + row * selected_stride + position)
            key = _key_rows(keys, key_strides, blocks, position, BLOCK_SIZE)
            latent = load_heads(key, DTYPE, LATENT, LATENT_COLUMNS)
            rest = load_heads(key + LATENT, DTYPE, REST, REST_COLUMNS)
            score = tl.dot(rest_query, tl.trans(rest), input_precision="ieee")
            score = tl.dot(latent_query, tl.trans(latent), score, input_precision="ieee")
            score = tl.where((at < end)[None, :], score * scale, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(score, 1))
            weight, fade = tl.exp2(score - new_peak[:, None]), tl.exp2(peak - new_peak)
            total = tl.dot(weight.to(DTYPE), latent, total * fade[:, None], input_precision="ieee")
            mass, peak = mass * fade + tl.sum(weight, 1), new_peak
        mass = tl.where(mass == 0, 1.0, mass)  # a split with no keys, whose peak gives it no weight
        total *= (value_scale / mass)[:, None]
        feature = tl.arange(0, LATENT_COLUMNS)[None, :]
        inside = (head < HEADS)[:, None] & (feature < LATENT)
        if partials is None:
            tl.store(out + row * out_stride + head[:, None] * LATENT + feature, total, inside)
        else:
            part = (sequence.to(tl.int64) * HEADS + head) * splits + split
            tl.store(partials + part[:, None] * LATENT + feature, total, inside)
            tl.store(log_masses + part, peak + tl.log2(mass), head < HEADS)


@triton.jit(do_not_specialize=["sequences", "first_token"])
def rank_keys(
    ranks,
    q,
    weights,
    keys,
    step,
    sequences,
    first_token,
    ranks_stride,
    q_stride,
    weights_stride,
    key_strides,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The indexer's scores, as unsigned integers in the same order."""
    DTYPE: tl.constexpr = q.dtype.element_ty
    token = first_token + tl.program_id(0)
    _, blocks, seen = _locate(token, step, sequences)
    if seen > TOP:
        head, row = tl.arange(0, ROWS), token.to(tl.int64)
        starts = q + row * q_stride + tl.minimum(head, HEADS - 1) * WIDTH
        query = load_heads(starts, DTYPE, WIDTH, COLUMNS)
        weight = tl.load(weights + row * weights_stride + head, head < HEADS, other=0.0)
        for start in range(tl.program_id(1) * KEYS, seen, tl.num_programs(1) * KEYS):
            at = start + tl.arange(0, KEYS)
            rows = _key_rows(keys, key_strides, blocks, tl.minimum(at, seen - 1), BLOCK_SIZE)
            key = load_heads(rows, DTYPE, WIDTH, COLUMNS)
            products = tl.dot(query, tl.trans(key), input_precision="ieee")
            score = tl.sum(tl.where(products < 0, 0.0, products) * weight[:, None], 0)
            score = tl.where(score != score, -float("inf"), tl.where(score == 0, 0.0, score))
            bits = score.to(tl.int32, bitcast=True)
            to = ranks + tl.program_id(0).to(tl.int64) * ranks_stride + at
            tl.store(to, bits ^ (bits >> 31 | -0x80000000), at < seen)


@triton.jit(do_not_specialize=["sequences", "first_token"])
def keep_best(
    selected,
    ranks,
    step,
    sequences,
    first_token,
    selected_stride,
    ranks_stride,
    TOP: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Finds the lowest rank that is kept, a byte at a time, and then keeps keys in their order."""
    token = first_token + tl.program_id(0)
    _sequence, _blocks, seen = _locate(token, step, sequences)
    selected += token.to(tl.int64) * selected_stride
    ranks += tl.program_id(0).to(tl.int64) * ranks_stride
    if seen <= TOP:
        for start in range(0, TOP, KEYS):
            at = start + tl.arange(0, KEYS)
            tl.store(selected + at, tl.where(at < seen, at, -1), at < TOP)
    else:
        # `ties` is how many to take of those whose leading bytes are `floor`.
        floor, ties, digits = (seen * 0).to(tl.uint32), seen * 0 + TOP, tl.arange(0, 256)
        for shift in tl.static_range(24, -1, -8):
            counts = tl.full((256,), 0, tl.int32)
            for start in range(0, seen, KEYS):
                at = start + tl.arange(0, KEYS)
                leading = tl.load(ranks + at, at < seen).to(tl.uint32, bitcast=True) >> shift
                running = (at < seen) & (leading >> 8 == floor)
                counts += tl.histogram((leading & 255).to(tl.int32), 256, mask=running)
            digit = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= ties, digits, 0), 0)
            ties -= tl.sum(tl.where(digits > digit, counts, 0), 0)
            floor = floor << 8 | digit.to(tl.uint32)
        for start in range(0, seen, KEYS):
            at = start + tl.arange(0, KEYS)
            rank = tl.load(ranks + at, at < seen).to(tl.uint32, bitcast=True)
            tied = ((at < seen) & (rank == floor)).to(tl.int32)
            kept = ((at < seen) & (rank > floor)) | ((tied == 1) & (tl.cumsum(tied, 0) <= ties))
            tl.store(selected + tl.cumsum(kept.to(tl.int32), 0) - 1, at, kept)
            selected += tl.sum(kept.to(tl.int32), 0)
            ties -= tl.sum(tied, 0)


@triton.jit(do_not_specialize=["sequences"])
def list_slots(
    slots,
    starts,
    selected,
    step,
    sequences,
    selected_stride,
    TOP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
):
    """For AITER: the slots of a token's keys, from starts[token] on, or else in a row of TOP."""
    token = tl.program_id(0)
    _, blocks, seen = _locate(token, step, sequences)
    if selected is None:
        slots += tl.load(starts + token)
        end = seen
    else:
        slots += token.to(tl.int64) * TOP
        end = seen * 0 + TOP
    for start in range(0, end, KEYS):
        at = start + tl.arange(0, KEYS)
        position, live = at, (at < seen) & (at < end)
        if selected is not None:
            position = tl.load(selected + token.to(tl.int64) * selected_stride + at, live, other=0)
        slot = tl.load(blocks + position // BLOCK_SIZE, live) * BLOCK_SIZE + position % BLOCK_SIZE
        tl.store(slots + at, tl.where(live, slot, -1), at < end)
