"""Latent attention in its expanded form. Queries, keys and values are [tokens, heads, features]."""

import triton
import triton.language as tl

from atom_plugin.kernels.triton.attention_kernels import load_heads
from atom_plugin.kernels.triton.code_kernels import decode_fp8
from atom_plugin.kernels.triton.latent_kernels import LN_2, key_rows

_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _load_cached(place, inside, scale):
    x = tl.load(place, inside)
    if place.dtype.element_ty == tl.uint8:
        # No cache holds minus zero, whose code is gfx942's NaN.
        x = tl.where(x == 0x80, float("nan"), decode_fp8(x) * scale)
    return x


@triton.jit(do_not_specialize=["first_sequence", "first_key"])
def gather_latents(
    latents,
    k,
    keys,
    key_start,
    block_table,
    first_sequence,
    first_key,
    table_stride,
    key_strides,
    scale,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    LATENT_COLUMNS: tl.constexpr,
    ROPE_COLUMNS: tl.constexpr,
):
    """Copies latents out of the cache, and each one's RoPE key to the end of every head of `k`."""
    sequence, at = tl.program_id(1), tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    start = tl.load(key_start + sequence)
    count = tl.load(key_start + sequence + 1) - start
    blocks = block_table + (first_sequence + sequence).to(tl.int64) * table_stride
    position = first_key + tl.minimum(at, count - 1)
    key = key_rows(keys, key_strides, blocks, position, BLOCK_SIZE)[:, None]
    row, live = (start + at).to(tl.int64)[:, None], (at < count)[:, None]
    feature = tl.arange(0, LATENT_COLUMNS)[None, :]
    inside = live & (feature < LATENT)
    tl.store(latents + row * LATENT + feature, _load_cached(key + feature, inside, scale), inside)
    turned = tl.arange(0, ROPE_COLUMNS)[None, :]
    in_rope = live & (turned < ROPE)
    rope = _load_cached(key + LATENT + turned, in_rope, scale)
    for head in range(HEADS):
        tl.store(k + (row * HEADS + head) * (NOPE + ROPE) + NOPE + turned, rope, in_rope)


@triton.jit(do_not_specialize=["tokens"])
def attend_expanded(
    out,
    log_masses,
    q,
    k,
    v,
    query_start,
    key_start,
    tokens,
    out_stride,
    scale,
    CAUSAL: tl.constexpr,
    HEADS: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    FRONT_COLUMNS: tl.constexpr,
    BACK_COLUMNS: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr,
):
    """Flash attention, in base 2. A program takes ROWS tokens of one sequence under one head."""
    DTYPE: tl.constexpr = q.dtype.element_ty
    KEY_DIM: tl.constexpr = FRONT + BACK
    # A prompt's last tiles see the most keys, so they start first.
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS
    head, sequence = tl.program_id(1), tl.program_id(2)
    first_token, first_key = tl.load(query_start + sequence), tl.load(key_start + sequence)
    count = tl.load(query_start + sequence + 1) - first_token
    if first_row < count:
        end = tl.load(key_start + sequence + 1) - first_key
        row = first_row + tl.arange(0, ROWS)
        last_seen = end - count + row
        if CAUSAL:
            end = tl.minimum(end, end - count + first_row + ROWS)
        token = (first_token + tl.minimum(row, count - 1)).to(tl.int64)
        query = q + (token * HEADS + head) * KEY_DIM
        front_query = load_heads(query, DTYPE, FRONT, FRONT_COLUMNS)
        if BACK > 0:
            back_query = load_heads(query + FRONT, DTYPE, BACK, BACK_COLUMNS)
        total = tl.full((ROWS, VALUE_COLUMNS), 0.0, tl.float32)
        mass, peak = tl.full((ROWS,), 0.0, tl.float32), tl.full((ROWS,), _LOWEST, tl.float32)
        for start in range(0, end, KEYS):
            at = start + tl.arange(0, KEYS)
            # Past the end, the last key is read again: masks on these loads would spill registers.
            place = (first_key + tl.minimum(at, end - 1)).to(tl.int64) * HEADS + head
            front = load_heads(k + place * KEY_DIM, DTYPE, FRONT, FRONT_COLUMNS)
            score = tl.dot(front_query, tl.trans(front), input_precision="ieee")
            if BACK > 0:
                back = load_heads(k + place * KEY_DIM + FRONT, DTYPE, BACK, BACK_COLUMNS)
                score = tl.dot(back_query, tl.trans(back), score, input_precision="ieee")
            seen = at[None, :] <= last_seen[:, None] if CAUSAL else at[None, :] < end
            score = tl.where(seen, score * scale, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(score, 1))
            weight, fade = tl.exp2(score - new_peak[:, None]), tl.exp2(peak - new_peak)
            value = load_heads(v + place * VALUE_DIM, DTYPE, VALUE_DIM, VALUE_COLUMNS)
            total = tl.dot(weight.to(DTYPE), value, total * fade[:, None], input_precision="ieee")
            mass, peak = mass * fade + tl.sum(weight, 1), new_peak
        feature = tl.arange(0, VALUE_COLUMNS)[None, :]
        inside = (row < count)[:, None] & (feature < VALUE_DIM)
        to = out + token[:, None] * out_stride + head * VALUE_DIM + feature
        tl.store(to, total / mass[:, None], inside)
        if log_masses is not None:
            tl.store(log_masses + head * tokens + token, (peak + tl.log2(mass)) * LN_2, row < count)
