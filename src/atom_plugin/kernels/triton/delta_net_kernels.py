"""Kernels of the gated delta net. `prepare` runs first, then `recur`, and `finish` last.

A prepared token is fp32: q, k and v, then beta and the log of the decay for each value head.
`SIZES` is a `Sizes`, `step` is query_start, seq_lens, the block table, its stride and its block
size, and `slots` is the parts of `StateSlots` and their stride.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from atom_plugin import contract
from atom_plugin.kernels import interface

PADDING_SLOT = tl.constexpr(contract.PADDING_SLOT)
L2_EPS = tl.constexpr(interface.L2_EPS)


class Sizes(NamedTuple):
    """As `DeltaNetSpec` has them."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    max_drafts: int
    key_size: int
    value_size: int
    channels: int
    prepared_size: int


@triton.jit
def sequence_at(step, sequence):
    """Its first token, its number of tokens, how many came before them, and its slot."""
    query_start, seq_lens, block_table, table_stride, block_size = step
    first = tl.load(query_start + sequence)
    tokens, length = tl.load(query_start + sequence + 1) - first, tl.load(seq_lens + sequence)
    column = tl.maximum(length - 1, 0) // block_size
    slot = tl.load(block_table + sequence * table_stride + column, tokens > 0, other=PADDING_SLOT)
    return first, tokens, length - tokens, slot.to(tl.int64)


@triton.jit
def _owner(step, token, SEQUENCES: tl.constexpr, sequences):
    """As `sequence_at`, of the sequence that has this token."""
    each = tl.arange(0, SEQUENCES)
    ended = (tl.load(step[0] + each + 1, each < sequences, other=0) <= token) & (each < sequences)
    sequence = tl.sum(ended.to(tl.int32))
    first, tokens, cached, slot = sequence_at(step, tl.minimum(sequence, sequences - 1))
    return first, tokens, cached, tl.where(sequence < sequences, slot, PADDING_SLOT)


@triton.jit
def _heads(SIZES: tl.constexpr, HEADS: tl.constexpr, FEATURES: tl.constexpr):
    """This program's heads, counted through q, k and v, with their channels."""
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    feature, of_keys = tl.arange(0, FEATURES)[None, :], tl.minimum(head, 2 * SIZES.key_heads)
    channel = of_keys * SIZES.key_dim + (head - of_keys) * SIZES.value_dim + feature
    width = tl.where(head < 2 * SIZES.key_heads, SIZES.key_dim, SIZES.value_dim)
    return head, feature, channel, (feature < width) & (channel < SIZES.channels)


@triton.jit
def _certain(tokens, SIZES: tl.constexpr):
    return tl.where(tokens <= 1 + SIZES.max_drafts, 1, tokens)


@triton.jit(do_not_specialize=["sequences"])
def prepare(
    prepared,
    x,
    x_stride,
    weights,
    slots,
    step,
    sequences,
    SIZES: tl.constexpr,
    SEQUENCES: tl.constexpr,
    HEADS: tl.constexpr,
    FEATURES: tl.constexpr,
):
    conv_weight, decay_rate, dt_bias, _gain = weights
    _states, inputs, _drafts, _lengths, slot_stride = slots
    token = tl.program_id(0).to(tl.int64)
    first, _tokens, cached, slot = _owner(step, token, SEQUENCES, sequences)
    if slot == PADDING_SLOT:
        return
    head, _feature, channel, inside = _heads(SIZES, HEADS, FEATURES)
    mixed = tl.zeros((HEADS, FEATURES), tl.float32)
    for tap in tl.static_range(tl.constexpr(SIZES.conv_width)):  # Triton 3.6 needs the cast
        source = token - (SIZES.conv_width - 1 - tap)
        position = cached + source - first
        ring_row = tl.maximum(position, 0) % (SIZES.conv_width + SIZES.max_drafts)
        ring = inputs + slot * slot_stride + ring_row * SIZES.channels
        value = tl.load(x + source * x_stride + channel, inside & (source >= first), other=0.0)
        kept = tl.load(ring + channel, inside & (source < first) & (position >= 0), other=0.0)
        weight = tl.load(conv_weight + tap * SIZES.channels + channel, inside, other=0.0)
        mixed += (value.to(tl.float32) + kept) * weight
    mixed *= tl.sigmoid(mixed)
    scale = tl.rsqrt(tl.sum(mixed * mixed, axis=1, keep_dims=True) + L2_EPS)
    scale *= tl.where(head < SIZES.key_heads, SIZES.key_dim**-0.5, 1.0)
    row = prepared + token * SIZES.prepared_size
    tl.store(row + channel, mixed * tl.where(head < 2 * SIZES.key_heads, scale, 1.0), inside)

    head -= 2 * SIZES.key_heads
    is_value = (head >= 0) & (head < SIZES.value_heads)
    gates = x + token * x_stride + SIZES.channels + SIZES.value_size + head
    b = tl.load(gates, is_value, other=0.0).to(tl.float32)
    a = tl.load(gates + SIZES.value_heads, is_value, other=0.0).to(tl.float32)
    rate = tl.load(decay_rate + head, is_value, other=0.0)
    rate *= _softplus(a + tl.load(dt_bias + head, is_value, other=0.0))
    tl.store(row + SIZES.channels + head, tl.sigmoid(b), is_value)
    tl.store(row + SIZES.channels + SIZES.value_heads + head, -rate, is_value)


@triton.jit
def _softplus(x):
    """A slow head's rate lies in digits that 1 + exp(x) would round away."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def load_tokens(rows, live, head, key, value, SIZES: tl.constexpr):
    """A value head's q, k, v, beta and log decay, of the prepared tokens that `rows` point to."""
    of_key = head // (SIZES.value_heads // SIZES.key_heads) * SIZES.key_dim + key
    of_value = 2 * SIZES.key_size + head * SIZES.value_dim + value
    q = tl.load(rows + of_key, live & (key < SIZES.key_dim), other=0.0)
    k = tl.load(rows + SIZES.key_size + of_key, live & (key < SIZES.key_dim), other=0.0)
    v = tl.load(rows + of_value, live & (value < SIZES.value_dim), other=0.0)
    beta = tl.load(rows + SIZES.channels + head, live, other=0.0)
    return q, k, v, beta, tl.load(rows + SIZES.channels + SIZES.value_heads + head, live, other=0.0)


@triton.jit
def state_tile(slots, slot, head, key, value, SIZES: tl.constexpr):
    """The addresses of a program's [keys, values] of the state, and which of them exist."""
    at = slots[0] + slot * slots[4] + (head * SIZES.key_dim + key) * SIZES.value_dim + value
    return at, (key < SIZES.key_dim) & (value < SIZES.value_dim)


@triton.jit
def _absorb(state, row, head, key, value, SIZES: tl.constexpr):
    q, k, v, beta, log_decay = load_tokens(row, head >= 0, head, key, value, SIZES)
    state *= tl.exp(log_decay)
    state += k * (beta * (v - tl.sum(state * k, axis=0, keep_dims=True)))
    return state, tl.sum(state * q, axis=0, keep_dims=True)


@triton.jit
def recur(
    results,
    prepared,
    slots,
    step,
    SIZES: tl.constexpr,
    LONGEST: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):
    """Brings each state up to its step, and runs the sequences of up to LONGEST tokens, if set."""
    _states, _inputs, drafts, lengths, slot_stride = slots
    first, tokens, cached, slot = sequence_at(step, tl.program_id(0))
    if slot == PADDING_SLOT:
        return
    head, key = tl.program_id(1), tl.arange(0, KEYS)[:, None]
    value = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    at, inside = state_tile(slots, slot, head, key, value, SIZES)
    accepted = cached - tl.load(lengths + slot * slot_stride)
    follows = (cached > 0) & (accepted >= 0) & (accepted <= SIZES.max_drafts)
    follows &= cached <= tl.load(lengths + slot * slot_stride + 1)
    state = tl.load(at, inside & follows, other=0.0)
    state = tl.where(follows | (cached == 0), state, float("nan"))
    if SIZES.max_drafts:
        for draft in range(tl.where(follows, accepted, 0.0).to(tl.int32)):
            row = drafts + slot * slot_stride + draft * SIZES.prepared_size
            state, _ = _absorb(state, row, head, key, value, SIZES)
    if LONGEST:  # noqa: SIM102
        if tokens > LONGEST:
            tl.store(at, state, inside)
            return
    for index in range(tokens):
        token = (first + index).to(tl.int64)
        state, out = _absorb(state, prepared + token * SIZES.prepared_size, head, key, value, SIZES)
        feature = head * SIZES.value_dim + value
        tl.store(results + token * SIZES.value_size + feature, out, value < SIZES.value_dim)
        if index + 1 == _certain(tokens, SIZES):
            tl.store(at, state, inside)


@triton.jit(do_not_specialize=["sequences"])
def finish(
    out,
    out_stride,
    results,
    prepared,
    x,
    x_stride,
    weights,
    eps,
    slots,
    step,
    sequences,
    SIZES: tl.constexpr,
    SEQUENCES: tl.constexpr,
    HEADS: tl.constexpr,
    FEATURES: tl.constexpr,
):
    """The gated norm, and what the slot keeps of the step besides the state."""
    _states, inputs, drafts, lengths, slot_stride = slots
    token = tl.program_id(0).to(tl.int64)
    first, tokens, cached, slot = _owner(step, token, SEQUENCES, sequences)
    if slot == PADDING_SLOT:
        return
    head, feature, channel, inside = _heads(SIZES, HEADS, FEATURES)
    column, is_value = channel - 2 * SIZES.key_size, inside & (head >= 2 * SIZES.key_heads)
    result = tl.load(results + token * SIZES.value_size + column, is_value, other=0.0)
    result *= tl.rsqrt(tl.sum(result * result, axis=1, keep_dims=True) / SIZES.value_dim + eps)
    result *= tl.load(weights[3] + feature, feature < SIZES.value_dim, other=0.0)
    z = tl.load(x + token * x_stride + SIZES.channels + column, is_value, other=0.0).to(tl.float32)
    gated = (result * z * tl.sigmoid(z)).to(out.dtype.element_ty)
    tl.store(out + token * out_stride + column, gated, is_value)

    index, certain, start = token - first, _certain(tokens, SIZES), slot * slot_stride
    if tokens - index <= SIZES.conv_width + SIZES.max_drafts:
        ring_row = (cached + index) % (SIZES.conv_width + SIZES.max_drafts)
        given = tl.load(x + token * x_stride + channel, inside).to(tl.float32)
        tl.store(inputs + start + ring_row * SIZES.channels + channel, given, inside)
    if index >= certain:
        row = prepared + token * SIZES.prepared_size
        kept = drafts + start + (index - certain) * SIZES.prepared_size
        tl.store(kept + channel, tl.load(row + channel, inside), inside)
        gate = SIZES.channels + 2 * (head - 2 * SIZES.key_heads) + tl.arange(0, 2)[None, :]
        is_gate = (gate >= SIZES.channels) & (gate < SIZES.prepared_size)
        tl.store(kept + gate, tl.load(row + gate, is_gate), is_gate)
    if (index == 0) & (tl.program_id(1) == 0):
        tl.store(lengths + start, (cached + certain).to(tl.float32))
        tl.store(lengths + start + 1, (cached + tokens).to(tl.float32))
