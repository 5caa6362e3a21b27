"""The delta rule for a prefill, as matrix products over chunks of tokens.

What a token writes depends on what the tokens before it in its chunk wrote, which is a triangular
system. `invert` solves that for all chunks at once, and `scan` carries the state through them.
"""

import triton
import triton.language as tl

from atom_plugin.kernels.triton.delta_net_kernels import (
    PADDING_SLOT,
    load_tokens,
    sequence_at,
    state_tile,
)


@triton.jit
def _dot(a, b):
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def _log_kept(log_decay, row, column):
    """Of what token `column` wrote, by token `row`. Running sums would cancel in a difference."""
    return tl.cumsum(tl.where(row > column, log_decay, 0.0), axis=0)


@triton.jit
def _inverse_at(inverses, chunk, head, row, column, SIZES: tl.constexpr, CHUNK: tl.constexpr):
    return (
        inverses + ((chunk.to(tl.int64) * SIZES.value_heads + head) * CHUNK + row) * CHUNK + column
    )


@triton.jit
def invert(
    inverses,
    prepared,
    chunks,  # the first token and the number of tokens of each
    SIZES: tl.constexpr,
    KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,  # its binary logarithm
):
    chunk, head = tl.program_id(0), tl.program_id(1)
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    first, live = tl.load(chunks + 2 * chunk).to(tl.int64), row < tl.load(chunks + 2 * chunk + 1)
    rows, key = prepared + (first + row) * SIZES.prepared_size, tl.arange(0, KEYS)[None, :]
    _q, k, _v, beta, log_decay = load_tokens(rows, live, head, key, column, SIZES)
    overlap = beta * _dot(k, tl.trans(k)) * tl.exp(_log_kept(log_decay, row, column))
    # Blocks on the diagonal double in size. A power series would lose all digits on equal keys.
    inverse = tl.where(row == column, 1.0, 0.0)
    for level in tl.static_range(LEVELS):
        joins = (row > column) & ((row ^ column) >> level == 1)
        inverse -= _dot(inverse, _dot(tl.where(joins, overlap, 0.0), inverse))
    tl.store(_inverse_at(inverses, chunk, head, row, column, SIZES, CHUNK), inverse)


@triton.jit
def scan(
    results,
    prepared,
    inverses,
    prefills,  # the sequence and the first chunk of each
    slots,
    step,
    SIZES: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CHUNK: tl.constexpr,
):
    first, tokens, _cached, slot = sequence_at(step, tl.load(prefills + 2 * tl.program_id(0)))
    if slot == PADDING_SLOT:
        return
    first_chunk, head = tl.load(prefills + 2 * tl.program_id(0) + 1), tl.program_id(1)
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    key, value = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    at, inside = state_tile(slots, slot, head, key[:, None], value, SIZES)
    state = tl.load(at, inside, other=0.0)
    for chunk in range(tl.cdiv(tokens, CHUNK)):
        token, live = (first + chunk * CHUNK + row).to(tl.int64), chunk * CHUNK + row < tokens
        rows = prepared + token * SIZES.prepared_size
        q, k, v, beta, log_decay = load_tokens(rows, live, head, key[None, :], value, SIZES)
        inverse = tl.load(
            _inverse_at(inverses, first_chunk + chunk, head, row, column, SIZES, CHUNK)
        )
        # Triton 3.6 cannot compile the cumsum of a single column for NVIDIA.
        so_far = tl.sum(tl.where(row >= column, tl.trans(log_decay), 0.0), axis=1, keep_dims=True)
        of_state, log_kept = tl.exp(so_far), _log_kept(log_decay, row, column)
        written = _dot(inverse, beta * (v - of_state * _dot(k, state)))
        scores = tl.where(row >= column, _dot(q, tl.trans(k)) * tl.exp(log_kept), 0.0)
        out = of_state * _dot(q, state) + _dot(scores, written)
        feature = head * SIZES.value_dim + value
        tl.store(
            results + token * SIZES.value_size + feature, out, live & (value < SIZES.value_dim)
        )
        by_end = tl.exp(tl.sum(tl.where(row == CHUNK - 1, log_kept, 0.0), axis=0))
        state = state * tl.exp(tl.sum(log_decay)) + _dot(tl.trans(k), written * by_end[:, None])
    tl.store(at, state, inside)
