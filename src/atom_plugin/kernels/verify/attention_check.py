"""The self-checks of the ops that have a paged cache."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec, Limits
from atom_plugin.kernels import interface
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.verify import paged_cases
from atom_plugin.kernels.verify.measure import CPU, REFERENCE, excess, moved, normal


def attention(
    op: interface.Attention, gpu: Gpu, spec: AttentionSpec, sinks: Tensor | None
) -> float:
    # Kernels are chosen by the batch: mixed, a few long decodes, or enough to fill the GPU.
    crowd = 2 * gpu.compute_units // spec.kv_heads + 1
    long = 300 + (spec.index_topk or 0)
    steps = [(0, 5), (70, 1), (30, 3)], [(long, 1)], [(i % 20, 1) for i in range(crowd)]
    reference = REFERENCE.attention(spec, moved(sinks, CPU))
    return max(
        excess(
            attend(op, gpu.device, spec, sequences, paging),
            attend(reference, CPU, spec, sequences, paging),
            spec.dtype,
        )
        for paging in (paged_cases.VLLM_PAGING, paged_cases.Paging(16, False, torch.int64))
        for sequences in steps
    )


def indexer(op: interface.Indexer, gpu: Gpu, spec: AttentionSpec) -> float:
    step = [(0, 2), ((spec.index_topk or 0) - 1, 3), (2 * (spec.index_topk or 0), 1)]
    found = paged_cases.selection(op, gpu.device, spec, step).cpu()
    wanted = paged_cases.selection(REFERENCE.indexer(spec), CPU, spec, step)
    return 0.0 if torch.equal(found, wanted) else math.inf


def attend(
    op: interface.Attention,
    device: torch.device,
    spec: AttentionSpec,
    sequences: Sequence[tuple[int, int]],
    paging: paged_cases.Paging,
) -> list[Tensor]:
    """As `paged_cases.attention`, but the op writes the history too, in a layout of its own."""
    history, blocks = paged_cases.paged_batch(
        [(0, sum(s)) for s in sequences], paging, device, padding=1
    )
    step, _ = paged_cases.paged_batch(sequences, paging, device, padding=1)
    shape = blocks, spec.kv_heads, paging.block_size, spec.cached_dim
    cache = paged_cases.paged_cache(
        torch.ones(shape, dtype=spec.cache_dtype, device=device), paging, spec
    )
    context = max(map(sum, sequences), default=1)
    angles = normal(torch.float32, context, (spec.head_dim - (spec.latent or 0)) // 2) * 3
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).to(device)
    widths = [heads * spec.head_dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
    plan = op.new_plan(Limits(len(history.slots), len(step.seq_lens), context))

    has_values = spec.latent is None
    plan.update(history)
    k, v = normal(spec.dtype, 2, len(history.slots), widths[1]).to(device)
    op.rotate_and_cache(
        k.new_empty(len(k), widths[0]), k, v if has_values else None, None, cache, plan
    )
    plan.update(step)
    q, k, v = normal(spec.dtype, len(step.slots), sum(widths)).to(device).split(widths, dim=1)
    out = q.new_zeros(len(q), spec.heads * spec.value_dim)
    op.rotate_and_cache(q, k, v if has_values else None, cos_sin, cache, plan)
    op.run(out, q, cache, plan, paged_cases.some_selection(step, spec.index_topk))
    return [out[:-1], q[:-1]]
