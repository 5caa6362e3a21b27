"""The indexer's kernels. A program serves one token. `step` is as in latent_kernels.py."""

import triton
import triton.language as tl

from atom_plugin.kernels.triton.attention_kernels import load_heads
from atom_plugin.kernels.triton.latent_kernels import blocks_of, key_rows


@triton.jit(do_not_specialize=["sequences", "first_token"])
def score_keys(
    scores,
    q,
    weights,
    keys,
    step,
    sequences,
    first_token,
    scores_stride,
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
    """Scores are ordered by their bits afterwards, so none is left NaN or minus zero."""
    DTYPE: tl.constexpr = q.dtype.element_ty
    token, row = first_token + tl.program_id(0), tl.program_id(0).to(tl.int64)
    seen = tl.load(step[1] + token)
    if seen > TOP:
        blocks, head = blocks_of(token, step, sequences), tl.arange(0, ROWS)
        starts = q + row * q_stride + tl.minimum(head, HEADS - 1) * WIDTH
        query = load_heads(starts, DTYPE, WIDTH, COLUMNS)
        weight = tl.load(weights + row * weights_stride + head, head < HEADS, other=0.0)
        for start in range(tl.program_id(1) * KEYS, seen, tl.num_programs(1) * KEYS):
            at = start + tl.arange(0, KEYS)
            rows = key_rows(keys, key_strides, blocks, tl.minimum(at, seen - 1), BLOCK_SIZE)
            key = load_heads(rows, DTYPE, WIDTH, COLUMNS)
            products = tl.dot(query, tl.trans(key), input_precision="ieee")
            score = tl.sum(tl.where(products < 0, 0.0, products) * weight[:, None], 0)
            score = tl.where(score != score, -float("inf"), tl.where(score == 0, 0.0, score))
            tl.store(scores + row * scores_stride + at, score, at < seen)


@triton.jit
def _load_ranks(scores, inside):
    """Unsigned integers in the order of the scores."""
    bits = tl.load(scores, inside).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 | -0x80000000)).to(tl.uint32, bitcast=True)


@triton.jit(do_not_specialize=["first_token"])
def keep_best(
    selected,
    scores,
    key_counts,
    first_token,
    selected_stride,
    scores_stride,
    TOP: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Finds the lowest rank that is kept, a byte at a time, and then keeps keys in their order."""
    row = tl.program_id(0).to(tl.int64)
    seen = tl.load(key_counts + first_token + row)
    selected += row * selected_stride
    if seen <= TOP:
        for start in range(0, TOP, KEYS):
            at = start + tl.arange(0, KEYS)
            tl.store(selected + at, tl.where(at < seen, at, -1), at < TOP)
    elif scores is not None:
        own = scores + row * scores_stride
        # `ties` is how many to take of those whose leading bytes are `floor`.
        floor, ties, digits = (seen * 0).to(tl.uint32), seen * 0 + TOP, tl.arange(0, 256)
        for shift in tl.static_range(24, -1, -8):
            counts = tl.full((256,), 0, tl.int32)
            for start in range(0, seen, KEYS):
                at = start + tl.arange(0, KEYS)
                leading = _load_ranks(own + at, at < seen) >> shift
                running = (at < seen) & (leading >> 8 == floor)
                counts += tl.histogram((leading & 255).to(tl.int32), 256, mask=running)
            digit = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= ties, digits, 0), 0)
            ties -= tl.sum(tl.where(digits > digit, counts, 0), 0)
            floor = floor << 8 | digit.to(tl.uint32)
        for start in range(0, seen, KEYS):
            at = start + tl.arange(0, KEYS)
            rank = _load_ranks(own + at, at < seen)
            tied = ((at < seen) & (rank == floor)).to(tl.int32)
            kept = ((at < seen) & (rank > floor)) | ((tied == 1) & (tl.cumsum(tied, 0) <= ties))
            tl.store(selected + tl.cumsum(kept.to(tl.int32), 0) - 1, at, kept)
            selected += tl.sum(kept.to(tl.int32), 0)
            ties -= tl.sum(tied, 0)
