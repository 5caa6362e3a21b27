"""Runs an op that a model is about to use, with its real weights, against `reference`.

Each check takes the op and what its factory was given, and returns the error as a multiple of
what is allowed. The reference runs on the CPU, so that a fault of the GPU's cannot cancel out.
"""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec, Limits, Sampling
from atom_plugin.kernels import interface
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import ExpertChoice, ExpertWeights, Gating, Projection, Routing
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.kernels.verify import cases, paged_cases
from atom_plugin.quantised import Quantised, Weight

_REFERENCE = ReferenceBackend()
_CPU = torch.device("cpu")
_ROWS = (1, 19)  # GEMM libraries have kernels of their own for a single row
# Real weights have outliers that the shared cases lack. A wrong kernel is off by far more.
_MARGIN = 2


def norm(
    op: interface.Norm,
    gpu: Gpu,
    weight: Tensor,
    eps: float,
    bias: Tensor | None,
    weight_offset: float,
) -> float:
    def run(op: interface.Norm, device: torch.device) -> list[Tensor]:
        rows = _normal(weight.dtype, 4, _ROWS[-1], len(weight)).to(device)
        plain, fused, x, residual = rows
        op(plain, x)
        op(fused, x, residual)
        heads = plain[:6].view(2, -1)
        op(heads, heads)
        return [rows]

    wanted = run(_REFERENCE.norm(weight.cpu(), eps, moved(bias, _CPU), weight_offset), _CPU)
    return _excess(run(op, gpu.device), wanted, weight.dtype)


def linear(op: interface.Linear, gpu: Gpu, projection: Projection) -> float:
    reference = _REFERENCE.linear(moved(projection, _CPU))
    return _project(op, reference, gpu, projection.weight, projection.weight.dtype)


def gated_linear(
    op: interface.Linear, gpu: Gpu, gate: Projection, up: Projection, gating: Gating
) -> float:
    reference = _REFERENCE.gated_linear(moved(gate, _CPU), moved(up, _CPU), gating)
    return _project(op, reference, gpu, gate.weight, gate.weight.dtype)


def head_linear(op: interface.Linear, gpu: Gpu, weight: Tensor) -> float:
    heads, outputs, inputs = weight.shape
    x = _normal(weight.dtype, _ROWS[-1], heads, inputs)
    found, wanted = (x.new_zeros((len(x), heads, outputs), device=d) for d in (gpu.device, _CPU))
    op(found, x.to(gpu.device))
    _REFERENCE.head_linear(weight.cpu())(wanted, x)
    return _excess([found], [wanted], weight.dtype)


def router(op: interface.Router, gpu: Gpu, projection: Projection, routing: Routing) -> float:
    count, hidden = projection.weight.shape
    x = _normal(projection.weight.dtype, _ROWS[-1], hidden)
    reference = _REFERENCE.router(moved(projection, _CPU), moved(routing, _CPU))
    found, wanted = (
        cases.routed(each, x.to(device), count, routing)
        for each, device in ((op, gpu.device), (reference, _CPU))
    )
    # Sums in another order may settle a near tie otherwise, so one token may differ.
    pairs = zip(found, wanted, strict=True)
    return sorted(_excess([a], [b], torch.float16) for a, b in pairs)[-2]


def experts(op: interface.Experts, gpu: Gpu, weights: ExpertWeights) -> float:
    # The CPU would be slow over them all, so it gets the first, a middle one and the last.
    count, hidden, _ = weights.down.weight.shape
    tried = torch.tensor(sorted({0, count // 2, count - 1}))
    reference = _REFERENCE.experts(_mapped(weights, lambda x: x[tried.to(x.device)].cpu()))
    x = _normal(weights.down.weight.dtype, _ROWS[-1], hidden)
    ids = _normal(torch.float32, len(x), len(tried)).argsort()[:, :2]
    shares = _normal(torch.float32, *ids.shape).softmax(-1)
    wanted = torch.empty_like(x)
    reference(wanted, x, ExpertChoice(shares, ids, shares))
    found = [torch.zeros_like(x[:rows], device=gpu.device) for rows in _ROWS]
    for out in found:
        parts = x, shares, tried[ids].int(), shares
        rows, *choice = (part[: len(out)].to(gpu.device) for part in parts)
        op(out, rows, ExpertChoice(*choice))
    down = weights.down.weight
    if isinstance(down, Quantised) and down.input_quant:
        # An input that falls a hair the other side of a step moves its token by far more than
        # 16 bits do. That is rare, whereas a wrong kernel moves them all.
        pairs = zip(torch.cat(found), torch.cat([wanted[:rows] for rows in _ROWS]), strict=True)
        return statistics.median(_excess([a], [b], torch.bfloat16) for a, b in pairs)
    return _excess(found, [wanted[:rows] for rows in _ROWS], x.dtype)


def vocabulary(
    op: interface.Vocabulary, gpu: Gpu, table: Weight, logit_scale: float, soft_cap: float | None
) -> float:
    table = table.to(_CPU)
    reference = _REFERENCE.vocabulary(table, logit_scale, soft_cap)
    token_ids = torch.tensor([0, len(table) // 2, len(table) - 1])
    wanted = torch.zeros(3, table.shape[1], dtype=table.dtype)
    embedded = wanted.to(gpu.device, copy=True)
    op.embed(embedded, token_ids.to(gpu.device))
    reference.embed(wanted, token_ids)
    logits = _project(op.logits, reference.logits, gpu, table, torch.float32)
    return max(logits, _excess([embedded], [wanted], table.dtype))


def attention(
    op: interface.Attention, gpu: Gpu, spec: AttentionSpec, sinks: Tensor | None
) -> float:
    # Kernels are chosen by the batch: mixed, a few long decodes, or enough to fill the GPU.
    crowd = 2 * gpu.compute_units // spec.kv_heads + 1
    long = 300 + (spec.index_topk or 0)
    steps = [(0, 5), (70, 1), (30, 3)], [(long, 1)], [(i % 20, 1) for i in range(crowd)]
    reference = _REFERENCE.attention(spec, moved(sinks, _CPU))
    return max(
        _excess(
            attend(op, gpu.device, spec, sequences, paging),
            attend(reference, _CPU, spec, sequences, paging),
            spec.dtype,
        )
        for paging in (paged_cases.VLLM_PAGING, paged_cases.Paging(16, False, torch.int64))
        for sequences in steps
    )


def indexer(op: interface.Indexer, gpu: Gpu, spec: AttentionSpec) -> float:
    step = [(0, 2), ((spec.index_topk or 0) - 1, 3), (2 * (spec.index_topk or 0), 1)]
    found = paged_cases.selection(op, gpu.device, spec, step).cpu()
    wanted = paged_cases.selection(_REFERENCE.indexer(spec), _CPU, spec, step)
    return 0.0 if torch.equal(found, wanted) else math.inf


def sampler(op: interface.Sampler, gpu: Gpu) -> float:
    return _excess(sample(op, gpu.device), sample(_REFERENCE.sampler(), _CPU), torch.float32)


def sample(op: interface.Sampler, device: torch.device) -> list[Tensor]:
    """A token under each kind of filter, and the log-softmax."""
    logits = _normal(torch.float32, 4, 1000).to(device) * 3
    floats = [[0, 1, 2, 1], [1, 0.8, 1, 1], [0, 0, 0, 0.05]]
    temperature, top_p, min_p = torch.tensor(floats, dtype=torch.float32, device=device)
    top_k, seeds = torch.tensor([[0, 0, 20, 0], [1, 2, 3, 4]], device=device)
    tokens = op.sample(logits, Sampling(temperature, top_k, top_p, min_p, seeds, seeds))
    return [tokens, op.log_softmax(logits)]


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
    angles = _normal(torch.float32, context, (spec.head_dim - (spec.latent or 0)) // 2) * 3
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).to(device)
    widths = [heads * spec.head_dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
    plan = op.new_plan(Limits(len(history.slots), len(step.seq_lens), context))

    has_values = spec.latent is None
    plan.update(history)
    k, v = _normal(spec.dtype, 2, len(history.slots), widths[1]).to(device)
    op.rotate_and_cache(
        k.new_empty(len(k), widths[0]), k, v if has_values else None, None, cache, plan
    )
    plan.update(step)
    q, k, v = _normal(spec.dtype, len(step.slots), sum(widths)).to(device).split(widths, dim=1)
    out = q.new_zeros(len(q), spec.heads * spec.value_dim)
    op.rotate_and_cache(q, k, v if has_values else None, cos_sin, cache, plan)
    op.run(out, q, cache, plan, paged_cases.some_selection(step, spec.index_topk))
    return [out[:-1], q[:-1]]


def moved(argument: Any, device: torch.device) -> Any:
    return _mapped(argument, lambda tensor: tensor.to(device))


def _mapped(argument: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A factory's argument, with each tensor in it changed."""
    if isinstance(argument, Tensor):
        return change(argument)
    if dataclasses.is_dataclass(argument) and not isinstance(argument, type):
        fields = {name: _mapped(value, change) for name, value in vars(argument).items()}
        return dataclasses.replace(argument, **fields)
    return argument


def _project(
    op: interface.Linear, reference: interface.Linear, gpu: Gpu, weight: Weight, dtype: torch.dtype
) -> float:
    x = _normal(weight.dtype, _ROWS[-1], weight.shape[1])
    wanted = torch.empty(len(x), len(weight), dtype=dtype)
    reference(wanted, x)
    found = [torch.zeros_like(wanted[:rows], device=gpu.device) for rows in _ROWS]
    for out in found:
        op(out, x[: len(out)].to(gpu.device))
    return _excess(found, [wanted[:rows] for rows in _ROWS], weight.dtype)


def _normal(dtype: torch.dtype, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(len(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype)


def _excess(found: Sequence[Tensor], wanted: Sequence[Tensor], dtype: torch.dtype) -> float:
    return cases.error(found, wanted) / (cases.TOLERANCE[dtype] * _MARGIN)
