"""The self-checks of the ops that have a paged cache.

At load they make caches of their own. Given the host's `cache`, they borrow its last blocks, since
its size and layout choose the kernels, and a kernel whose offsets are too short fails only there.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from atom_plugin.contract import LONGEST_DECODE, AttentionSpec, Batch, KVCache, Limits
from atom_plugin.kernels import interface
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.verify import cases, paged_cases
from atom_plugin.kernels.verify.measure import CPU, REFERENCE, excess, moved, normal
from atom_plugin.kernels.verify.paged_cases import Paging, Sequences
from atom_plugin.quantised import Element

# Of `cases.error`, for softmax weights that are rounded to FP8: each is off by up to a sixteenth.
FP8_WEIGHTS_TOLERANCE = 2**-4
# Two prefills that share a launch, a decode, and a prefill whose keys are taken in two pieces.
EXPANDED_STEP = [(0, 20), (0, 13), (5, 1), (64, 180)]
# Past 512, `unified_attention` gives a small step to other kernels, however short its sequences.
_SERVED_CONTEXT = 1024


def attention(
    op: Any, gpu: Gpu, spec: AttentionSpec, sinks: Tensor | None, cache: KVCache | None = None
) -> float:
    # Kernels are chosen by the batch. Small steps have their keys split, and large ones do not.
    crowd = 2 * gpu.compute_units // spec.kv_heads + 1
    steps = [
        ([(0, LONGEST_DECODE + 1), (70, 1), (30, 3)], _SERVED_CONTEXT),
        ([(300 + (spec.index_topk or 0), 1)], _SERVED_CONTEXT),
        ([(i % 20, 1) for i in range(crowd)], 0),
    ]
    if cache is not None:  # a prompt, which on an Instinct is long enough for the largest tiles
        steps.append(([(0, gpu.compute_units + 1)], 0))
        # Verify steps. Without speculation, a short prompt gets the same kernels.
        steps += [
            ([(33, 4), (0, 3)], _SERVED_CONTEXT),
            ([(30, LONGEST_DECODE)], _SERVED_CONTEXT),
            ([(i % 20, 2) for i in range(crowd)], 0),
        ]
    reference, in_fp8 = REFERENCE.attention(spec, moved(sinks, CPU)), op.multiplies_in_fp8
    excesses = [0.0]
    for paging in _pagings(cache, paged_cases.VLLM_PAGING, Paging(16, False, torch.int64)):
        for step, context in steps:
            if not _fits(step, paging, cache):
                continue
            with _borrowing(cache, step, paging):
                out, q = attend(op, gpu.device, spec, step, paging, cache, in_fp8, context)
            wanted_out, wanted_q = attend(reference, CPU, spec, step, paging, None, in_fp8)
            excesses.append(excess([q], [wanted_q], spec.dtype))
            if in_fp8:
                excesses.append(cases.error([out], [wanted_out]) / FP8_WEIGHTS_TOLERANCE)
            else:
                excesses.append(excess([out], [wanted_out], spec.dtype))
    return max(*excesses, _expanded(op, gpu, spec, cache))


def _expanded(op: Any, gpu: Gpu, spec: AttentionSpec, cache: KVCache | None) -> float:
    (paging,) = _pagings(cache, paged_cases.VLLM_PAGING)
    expands = spec.expanded and isinstance(op, interface.ExpandingAttention)
    if not expands or not _fits(EXPANDED_STEP, paging, cache):
        return 0.0
    with _borrowing(cache, EXPANDED_STEP, paging):
        found, left = attend_expanded(op, gpu.device, spec, EXPANDED_STEP, paging, cache)
    wanted, _ = attend_expanded(REFERENCE.attention(spec), CPU, spec, EXPANDED_STEP, paging)
    for rows in left:
        wanted[rows] = 0
    return excess([found], [wanted], spec.dtype)


def indexer(
    op: interface.Indexer, gpu: Gpu, spec: AttentionSpec, cache: KVCache | None = None
) -> float:
    top, (paging,) = spec.index_topk or 0, _pagings(cache, paged_cases.VLLM_PAGING)
    # The first has a prefill, which takes other kernels than a step that a graph can replay.
    steps = [(0, 2), (max(0, top - 5), 12), (2 * top, 1)], [(top - 1, 3), (2 * top, 1)]
    for step in (each for each in steps if _fits(each, paging, cache)):
        with _borrowing(cache, step, paging):
            found = paged_cases.selection(op, gpu.device, spec, step, paging, cache).cpu()
        wanted = paged_cases.selection(REFERENCE.indexer(spec), CPU, spec, step, paging)
        if not torch.equal(found, wanted):
            return math.inf
    return 0.0


def attend(
    op: interface.Attention,
    device: torch.device,
    spec: AttentionSpec,
    sequences: Sequences,
    paging: Paging,
    within: KVCache | None = None,
    fp8_queries: bool = False,
    context: int = 0,
) -> list[Tensor]:
    """As `paged_cases.attention`, but the op writes the history too, in a layout of its own.

    `fp8_queries` rounds them once they are rotated, so that an op which does so changes nothing.
    The step is planned for a `context` of at least that length.
    """
    step, cache, plan = _with_history(op, device, spec, sequences, paging, within, context)
    angles = normal(torch.float32, _context(sequences), (spec.head_dim - (spec.latent or 0)) // 2)
    cos_sin = torch.cat([(angles * 3).cos(), (angles * 3).sin()], dim=1).to(device)
    widths = [heads * spec.head_dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
    q, k, v = normal(spec.dtype, len(step.slots), sum(widths)).to(device).split(widths, dim=1)
    out = q.new_zeros(len(q), spec.heads * spec.value_dim)
    op.rotate_and_cache(q, k, v if spec.latent is None else None, cos_sin, cache, plan)
    queries = Element.FP8.nearest(q.float()).to(q.dtype) if fp8_queries else q
    op.run(out, queries, cache, plan, paged_cases.some_selection(step, spec.index_topk))
    return [out[:-1], q[:-1]]


def attend_expanded(
    op: interface.Attention,
    device: torch.device,
    spec: AttentionSpec,
    sequences: Sequences,
    paging: Paging,
    within: KVCache | None = None,
) -> tuple[Tensor, list[slice]]:
    """Each head's value, and the rows that the op left as zeros.

    An op with no expanded form, as the reference's is, takes every row absorbed, in fp32.
    """
    assert spec.expanded
    step, cache, plan = _with_history(op, device, spec, sequences, paging, within)
    (key_dim, value_dim), latent, tokens = spec.expanded, spec.value_dim, len(step.slots)
    nope = key_dim - (spec.head_dim - latent)
    both = (normal(spec.dtype, spec.heads, nope + value_dim, latent) * latent**-0.5).to(device)
    w_uk, w_uv = both[:, :nope].mT.contiguous(), both[:, nope:].contiguous()
    q = normal(spec.dtype, tokens, spec.heads * key_dim).to(device).view(tokens, spec.heads, -1)
    q_nope, q_rope = q[..., :nope], q[..., nope:]
    if isinstance(op, interface.ExpandingAttention):
        out, weights = q.new_zeros(tokens, spec.heads * value_dim), interface.UpProjections(
            w_uk, w_uv
        )
        left = op.run_expanded(out, q_nope, q_rope, weights, cache, plan)
        return out[:-1], [run.rows for run in left]
    absorbed = torch.einsum("thn,hln->thl", q_nope.float(), w_uk.float())
    latents = absorbed.new_zeros(absorbed.shape)
    op.run(latents.flatten(1), torch.cat([absorbed, q_rope], dim=2).flatten(1), cache, plan)
    return torch.einsum("thl,hvl->thv", latents, w_uv.float()).flatten(1)[:-1], []


def _with_history(
    op: interface.Attention,
    device: torch.device,
    spec: AttentionSpec,
    sequences: Sequences,
    paging: Paging,
    within: KVCache | None,
    context: int = 0,
) -> tuple[Batch, KVCache, interface.Plan]:
    """A padded step, its plan, and a cache in which the op has written every token's keys."""
    history, step, cache = paged_cases.unwritten(spec, sequences, paging, device, within)
    k, v = normal(spec.dtype, 2, len(history.slots), spec.kv_heads * spec.head_dim).to(device)
    unused_q = k.new_empty(len(k), spec.heads * spec.head_dim)
    longest = max(context, _context(sequences))

    def planned(batch: Batch) -> interface.Plan:
        plan = op.new_plan(Limits(len(batch.slots), len(batch.seq_lens), longest))
        plan.update(batch)
        return plan

    values = v if spec.latent is None else None
    op.rotate_and_cache(unused_q, k, values, None, cache, planned(history))
    return step, cache, planned(step)


def _context(sequences: Sequences) -> int:
    return max(map(sum, sequences), default=1)


def _pagings(cache: KVCache | None, *without_one: Paging) -> Sequence[Paging]:
    return without_one if cache is None else [Paging(cache.keys.shape[2], True, torch.int32)]


def _fits(sequences: Sequences, paging: Paging, cache: KVCache | None) -> bool:
    return cache is None or paged_cases.count_blocks(sequences, paging, 1) <= len(cache.keys)


@contextlib.contextmanager
def _borrowing(cache: KVCache | None, sequences: Sequences, paging: Paging) -> Iterator[None]:
    """Puts back the last blocks, and block 0, which an op may clear of NaN."""
    last = slice(-paged_cases.count_blocks(sequences, paging, 1), None)
    halves = () if cache is None else (cache.keys, cache.values)
    borrowed = [half[blocks] for half in halves for blocks in (slice(1), last)]
    copies = [part.to(CPU, copy=True) for part in borrowed]
    try:
        yield
    finally:
        for part, copy in zip(borrowed, copies, strict=True):
            part.copy_(copy)
