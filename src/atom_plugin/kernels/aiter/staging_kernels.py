"""Our Triton kernels that put a step into the form that AITER's attention wants.

AITER reads whole tiles, and gives the keys past a sequence's end a weight of zero. That does not
cancel a NaN or an infinity, which a failed request can leave behind. Past the end lie the rest of
the sequence's last block and then block 0, which both hosts keep for padding.
"""

import triton
import triton.language as tl

from atom_plugin.kernels.triton.attention_kernels import in_key, in_value, write
from atom_plugin.kernels.triton.latent_kernels import blocks_of


@triton.jit
def _scrub(place, inside):
    x = tl.load(place, inside, other=0)
    if place.dtype.element_ty == tl.uint8:
        broken = ((x & 0x7F) == 0x7F) | (x == 0x80)  # NaN in OCP's FP8, or in gfx942's
    else:
        broken = ~(tl.abs(x.to(tl.float32)) < float("inf"))
    tl.store(place, tl.zeros_like(x), inside & broken)


@triton.jit(do_not_specialize=["sequences"])
def scrub_unused(
    keys,
    values,
    query_start,
    slots,
    seq_lens,
    block_table,
    safe_lens,
    sequences,
    table_stride,
    key_strides,
    value_strides,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PACK: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Makes one head of what follows a sequence finite. One more program takes block 0.

    The assembly gives NaN for a token with no keys, so in `safe_lens` padding has some, in block 0.
    """
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    block, first = sequence * 0, sequence * 0
    if sequence < sequences:
        end = tl.load(query_start + sequence + 1)
        count = end - tl.load(query_start + sequence)
        slot = tl.load(slots + end - 1, count > 0, other=-1)
        block = tl.maximum(slot, 0) // BLOCK_SIZE
        first = tl.where(slot < 0, BLOCK_SIZE, slot % BLOCK_SIZE + 1)
        if safe_lens is not None and head == 0:
            length = tl.where(slot < 0, tl.maximum(count, 1), tl.load(seq_lens + sequence))
            tl.store(safe_lens + sequence, length)
            tl.store(block_table + sequence * table_stride, 0, slot < 0)
    keys += block * key_strides[0] + head * key_strides[1]
    values += block * value_strides[0] + head * value_strides[1]
    feature = tl.arange(0, COLUMNS)[None, :]
    for start in range(first, BLOCK_SIZE, 16):
        offset = start + tl.arange(0, 16)[:, None]
        inside = (offset < BLOCK_SIZE) & (feature < HEAD_DIM)
        key_at = offset * (key_strides[2] if PACK is None else PACK)
        _scrub(keys + key_at + in_key(feature, BLOCK_SIZE, PACK), inside)
        _scrub(values + in_value(offset, feature, value_strides[2], HEAD_DIM, PACK), inside)


@triton.jit
def stage_queries(
    staged,
    q,
    q_stride,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    FP8_NAN: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Pads each token's heads with zeros, and rounds them to FP8 if `staged` holds bytes."""
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    query = tl.load(q + token * q_stride + at, at < WIDTH, other=0.0)
    write(staged + token * PADDED_WIDTH + at, query, 1.0, at < PADDED_WIDTH, FP8_NAN)


@triton.jit(do_not_specialize=["sequences", "first_token", "longest", "splits", "parts"])
def list_slots(
    slots,
    slot_starts,
    row_starts,
    split_starts,
    last_page_lens,
    log_masses,
    keys,
    selected,
    step,
    sequences,
    first_token,
    selected_stride,
    longest,
    splits,
    parts,
    GROUPS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Describes each of a token's GROUPS of heads as a sequence of one query, in pages of one key.

    Padding gets one key, in slot 0. The grid's second axis shares out a row's keys. Each row clears
    `parts` of the log masses.
    """
    row, lane = tl.program_id(0), tl.arange(0, KEYS)
    token, key_counts = row // GROUPS, step[1] + first_token
    earlier = tl.full((KEYS,), 0, tl.int32)
    for start in range(0, token, KEYS):
        counts = tl.load(key_counts + start + lane, start + lane < token, other=0)
        earlier += tl.where(start + lane < token, tl.minimum(tl.maximum(counts, 1), longest), 0)
    seen = tl.minimum(tl.load(key_counts + token), longest)
    count = tl.maximum(seen, 1)
    first = tl.sum(earlier, 0) * GROUPS + row % GROUPS * count
    blocks = blocks_of(first_token + token, step, sequences)
    for start in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
        at = start + lane
        position = at
        if selected is not None:
            chosen = selected + token.to(tl.int64) * selected_stride
            position = tl.load(chosen + at, at < seen, other=0)
        block = tl.load(blocks + position // BLOCK_SIZE, at < seen, other=0)
        tl.store(slots + first + at, block * BLOCK_SIZE + position % BLOCK_SIZE, at < count)
    if tl.program_id(1) == 0:
        edge = tl.arange(0, 2)  # a row writes where it ends, and the first also where it starts
        ours = (edge == 1) | (row == 0)
        tl.store(slot_starts + row + edge, first + edge * count, ours)
        tl.store(row_starts + row + edge, row + edge, ours)
        tl.store(split_starts + row + edge, (row + edge) * splits, ours)
        tl.store(last_page_lens + row, 1)
        # The assembly writes nothing for a split that gets no keys.
        for start in range(0, parts, KEYS):
            tl.store(log_masses + row * parts + start + lane, -float("inf"), start + lane < parts)
        if row == 0:
            for start in range(0, HEAD_DIM, KEYS):
                _scrub(keys + start + lane, start + lane < HEAD_DIM)
