"""Kernels for a mixture of experts. A pair is one token under one of its experts."""

import triton
import triton.language as tl

from atom_plugin.kernels.triton.code_kernels import multiply

_LOWEST = tl.constexpr(-3e38)


@triton.jit
def _first_best(keys, allowed, index):
    """Of a vector: the lowest index among the allowed keys that are highest."""
    best = tl.max(tl.where(allowed, keys, -float("inf")), 0)
    return tl.min(tl.where(allowed & (keys == best), index, 1 << 30), 0)


@triton.jit
def route(
    ids,
    weights,
    scores,
    bias,
    correction_bias,
    ids_stride,
    weights_stride,
    scores_stride,
    scale,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SHARED: tl.constexpr,
    NORMALISE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_KEPT: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
):
    """One program for each token."""
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    allowed = expert < EXPERTS
    key = tl.load(scores + token * scores_stride + expert, allowed, other=-float("inf"))
    if bias is not None:
        key += tl.load(bias + expert, allowed, other=0.0).to(tl.float32)
    if correction_bias is None:
        weight = tl.exp(key - tl.max(key, 0))
        weight /= tl.sum(weight, 0)
    else:
        weight = 1 / (1 + tl.exp(-key))
        key = weight + tl.load(correction_bias + expert, allowed, other=0.0)
    key = tl.where(key > _LOWEST, key, _LOWEST)  # so that NaN too has a place in the order

    if GROUPS > 1:
        group, merit = expert // (EXPERTS // GROUPS), key
        for each in range(GROUPS):
            within = group == each
            first = expert == _first_best(key, within, expert)
            second = tl.max(tl.where(within & ~first, key, _LOWEST), 0)
            if correction_bias is None:
                second = 0.0
            merit = tl.where(within, tl.sum(tl.where(first, key, 0.0), 0) + second, merit)
        passed_over = allowed
        for _ in range(GROUPS_KEPT):
            passed_over &= group != _first_best(merit, passed_over, group)
        allowed &= ~passed_over

    slot = tl.arange(0, SLOTS)
    chosen_ids, chosen = EXPERTS + slot - CHOSEN, tl.full((SLOTS,), 0.0, tl.float32)
    for each in range(CHOSEN):
        best = _first_best(key, allowed, expert)
        allowed &= expert != best
        chosen_ids = tl.where(slot == each, best, chosen_ids)
        chosen = tl.where(slot == each, tl.sum(tl.where(expert == best, weight, 0.0), 0), chosen)
    if NORMALISE:
        chosen /= tl.sum(chosen, 0) + 1e-20
    inside = slot < CHOSEN + SHARED
    tl.store(ids + token * ids_stride + slot, chosen_ids, inside)
    chosen = tl.where(slot < CHOSEN, chosen * scale, 1.0)
    tl.store(weights + token * weights_stride + slot, chosen, inside)


@triton.jit
def project_pairs(
    out,
    x,
    biases,
    pair_weights,
    pairs,
    starts,
    x_stride,
    slope,
    limit,
    offset,
    matrix,
    scales,
    zero_points,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Either half of the experts. `pairs` is sorted by expert, and expert e's begin at starts[e].

    Without `pair_weights`, a matrix's outputs alternate between gate and up. With them, the result
    is weighted. SLOTS pairs share each row of x.

    Expert e owns the tiles from `starts[e] // ROWS + e` on, so the grid depends on no choice.
    """
    tile = tl.program_id(0)
    expert, beyond = tile * 0, tile * 0 + EXPERTS
    while beyond - expert > 1:
        middle = (expert + beyond) // 2
        reached = tl.load(starts + middle) // ROWS + middle <= tile
        expert, beyond = tl.where(reached, middle, expert), tl.where(reached, beyond, middle)
    start, end = tl.load(starts + expert), tl.load(starts + expert + 1)
    first = start + (tile - start // ROWS - expert) * ROWS
    if first < end:
        place = first + tl.arange(0, ROWS)
        # Past an end, the last row or column is read again: masked loads cost registers.
        pair = tl.load(pairs + tl.minimum(place, end - 1))[:, None]
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        read = expert.to(tl.int64) * OUTPUTS + tl.minimum(column, OUTPUTS - 1)
        source, span = x + pair // SLOTS * x_stride, (0, INPUTS)
        total = multiply(
            source,
            matrix,
            scales,
            zero_points,
            read,
            span,
            INPUTS,
            ELEMENT,
            GROUP,
            ROWS,
            COLUMNS,
            DEPTH,
        )
        if biases is not None:
            total += tl.load(biases + read).to(tl.float32)[None, :]
        live = (place < end)[:, None]
        if pair_weights is None:
            gate, up = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))
            gate = tl.where(gate > limit, limit, gate)
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
            half = (tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2))[None, :]
            gated = gate / (1 + tl.exp(-slope * gate)) * (up + offset)
            tl.store(out + pair * (OUTPUTS // 2) + half, gated, live & (half < OUTPUTS // 2))
        else:
            total *= tl.load(pair_weights + pair)
            tl.store(
                out + pair * OUTPUTS + column[None, :], total, live & (column < OUTPUTS)[None, :]
            )
