"""Absorbed latent attention. A program serves one token, and its rows are heads.

`step, sequences, first_token` are the plan's `layout`.
"""

import triton
import triton.language as tl

from atom_plugin.kernels.triton.attention_kernels import load_heads

_LOWEST = tl.constexpr(-1e30)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def blocks_of(token, step, sequences):
    """The block table's row for the token's sequence."""
    query_start, _key_counts, block_table, table_stride = step
    sequence, beyond = token * 0, token * 0 + sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        reached = tl.load(query_start + middle) <= token
        sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
    return block_table + sequence.to(tl.int64) * table_stride


@triton.jit
def key_rows(keys, key_strides, blocks, position, BLOCK_SIZE: tl.constexpr):
    position = position.to(tl.uint32)
    block = tl.load(blocks + position // BLOCK_SIZE).to(tl.int64)
    return keys + block * key_strides[0] + (position % BLOCK_SIZE).to(tl.int64) * key_strides[2]


@triton.jit(do_not_specialize=["sequences", "first_token"])
def attend_latent(
    out,
    q,
    keys,
    selected,
    step,
    sequences,
    first_token,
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
    token, row = first_token + tl.program_id(0), tl.program_id(0).to(tl.int64)
    split, splits = tl.program_id(2), tl.num_programs(2)
    blocks, seen = blocks_of(token, step, sequences), tl.load(step[1] + token)
    if selected is not None:
        seen = tl.minimum(seen, TOP)
    share = (seen + splits * KEYS - 1) // (splits * KEYS) * KEYS
    end = tl.minimum(seen, (split + 1) * share)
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
        key = key_rows(keys, key_strides, blocks, position, BLOCK_SIZE)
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
        part = (row * splits + split) * HEADS + head
        tl.store(partials + part[:, None] * LATENT + feature, total, inside)
        tl.store(log_masses + part, (peak + tl.log2(mass)) * LN_2, head < HEADS)


@triton.jit(do_not_specialize=["splits"])
def merge_latent(
    out,
    partials,
    log_masses,
    splits,
    out_stride,
    GROUPS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Joins the splits of one head of one token. One whose log mass is -inf was never written."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    split, feature = tl.arange(0, MOST_SPLITS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    row = token * GROUPS + head // GROUP_HEADS
    part = (row * splits + split) * GROUP_HEADS + head % GROUP_HEADS
    log_mass = tl.load(log_masses + part, split < splits, other=-float("inf"))
    weight = tl.exp(log_mass - tl.maximum(tl.max(log_mass, 0), _LOWEST))
    inside = (log_mass != -float("inf"))[:, None] & (feature < LATENT)[None, :]
    partial = tl.load(partials + part[:, None] * LATENT + feature[None, :], inside, other=0.0)
    mass = tl.sum(weight, 0)  # 0 for padding that belongs to no sequence
    merged = tl.sum(partial * weight[:, None], 0) / tl.where(mass == 0, 1.0, mass)
    tl.store(out + token * out_stride + head * LATENT + feature, merged, feature < LATENT)
