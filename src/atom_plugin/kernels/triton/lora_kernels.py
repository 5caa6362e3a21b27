"""The two halves of a low-rank update. A program takes the tokens of a block that have its slot.

A prompt's block has one slot, so the other slots' programs end at once.
"""

import triton
import triton.language as tl


@triton.jit
def _own_tokens(token_slots, ranks, tokens, ROWS: tl.constexpr):
    """The slot, the block's tokens, which of them have it, and its rank, or 0 if none does."""
    slot, token = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    own = tl.load(token_slots + token, token < tokens, other=-1) == slot
    rank = tl.load(ranks + slot) * tl.max(own.to(tl.int32))
    return slot.to(tl.int64), token.to(tl.int64), own, rank


@triton.jit(do_not_specialize=["tokens"])
def shrink(
    shrunk,
    x,
    x_stride,
    a,
    token_slots,
    ranks,
    tokens,
    INPUTS: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    slot, token, own, rank = _own_tokens(token_slots, ranks, tokens, ROWS)
    if tl.program_id(2) * RANKS >= rank:
        return
    r = tl.program_id(2) * RANKS + tl.arange(0, RANKS)[None, :]
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for first in range(0, INPUTS, COLUMNS):
        i = first + tl.arange(0, COLUMNS)
        rows = tl.load(x + token * x_stride + i[None, :], own & (i[None, :] < INPUTS), other=0.0)
        at = a + (slot * RANK + r) * INPUTS + i[:, None]
        weights = tl.load(at, (r < rank) & (i[:, None] < INPUTS), other=0.0)
        total = tl.dot(rows, weights, total, input_precision="ieee")
    tl.store(shrunk + token * RANK + r, total.to(shrunk.dtype.element_ty), own & (r < rank))


@triton.jit(do_not_specialize=["tokens"])
def expand(
    out,
    out_stride,
    shrunk,
    b,
    scales,
    token_slots,
    ranks,
    tokens,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    slot, token, own, rank = _own_tokens(token_slots, ranks, tokens, ROWS)
    if rank == 0:
        return
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, rank, RANKS):
        r = first + tl.arange(0, RANKS)
        rows = tl.load(shrunk + token * RANK + r[None, :], own & (r[None, :] < rank), other=0.0)
        at = b + (slot * RANK + r[:, None]) * OUTPUTS + column
        weights = tl.load(at, (r[:, None] < rank) & (column < OUTPUTS), other=0.0)
        total = tl.dot(rows, weights, total, input_precision="ieee")
    at, inside = out + token * out_stride + column, own & (column < OUTPUTS)
    updated = tl.load(at, inside, other=0.0).to(tl.float32) + total * tl.load(scales + slot)
    tl.store(at, updated.to(out.dtype.element_ty), inside)
