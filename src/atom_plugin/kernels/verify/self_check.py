"""Runs an op that a model is about to use, with its real weights, against `reference`.

Each check takes the op and what its factory was given, and returns the error as a multiple of
what is allowed. The reference runs on the CPU, so that a fault of the GPU's cannot cancel out.
"""

from typing import Any

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec, LowRank, Sampling
from atom_plugin.kernels import interface
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import Gating, LoraSpec, Projection, Routing
from atom_plugin.kernels.verify import cases
from atom_plugin.kernels.verify.measure import CPU, REFERENCE, ROWS, excess, moved, normal
from atom_plugin.quantised import Quantised, Weight


def norm(
    op: interface.Norm,
    gpu: Gpu,
    weight: Tensor,
    eps: float,
    bias: Tensor | None,
    weight_offset: float,
) -> float:
    def run(op: interface.Norm, device: torch.device) -> list[Tensor]:
        rows = normal(weight.dtype, 4, ROWS[-1], len(weight)).to(device)
        plain, fused, x, residual = rows
        op(plain, x)
        op(fused, x, residual)
        heads = plain[:6].view(2, -1)
        op(heads, heads)
        return [rows]

    wanted = run(REFERENCE.norm(weight.cpu(), eps, moved(bias, CPU), weight_offset), CPU)
    return excess(run(op, gpu.device), wanted, weight.dtype)


def quantising_norm(op: interface.Norm, gpu: Gpu, linear: Any, weight: Tensor, eps: float) -> float:
    """`linear` has been checked. Its second call on a result has to quantise that itself."""

    def run(norm: interface.Norm, device: torch.device) -> list[Tensor]:
        plain, added, x, residual = normal(weight.dtype, 4, ROWS[-1], len(weight)).to(device)
        norm(plain, x)
        norm(added, x, residual)
        return [plain, residual, added]

    found, wanted = run(op, gpu.device), run(REFERENCE.norm(weight.cpu(), eps), CPU)
    fused, apart = found[-1].new_zeros((2, ROWS[-1], linear.outputs))
    linear(fused, found[-1])
    linear(apart, found[-1])
    return excess([*found, fused], [*wanted, apart], weight.dtype)


def linear(op: interface.Linear, gpu: Gpu, projection: Projection) -> float:
    reference = REFERENCE.linear(moved(projection, CPU))
    return _project(op, reference, gpu, projection.weight, projection.weight.dtype)


def gated_linear(
    op: interface.Linear, gpu: Gpu, gate: Projection, up: Projection, gating: Gating
) -> float:
    reference = REFERENCE.gated_linear(moved(gate, CPU), moved(up, CPU), gating)
    return _project(op, reference, gpu, gate.weight, gate.weight.dtype)


def input_rounding(op: interface.Linear, gpu: Gpu, like: Quantised) -> float:
    x = normal(like.dtype, ROWS[-1], like.shape[-1])
    found, wanted = (torch.zeros_like(x, device=device) for device in (gpu.device, CPU))
    op(found, x.to(gpu.device))
    REFERENCE.input_rounding(like.to(CPU))(wanted, x)
    return excess([found], [wanted], like.dtype)


def head_linear(op: interface.Linear, gpu: Gpu, weight: Tensor) -> float:
    heads, outputs, inputs = weight.shape
    x = normal(weight.dtype, ROWS[-1], heads, inputs)
    found, wanted = (x.new_zeros((len(x), heads, outputs), device=d) for d in (gpu.device, CPU))
    op(found, x.to(gpu.device))
    REFERENCE.head_linear(weight.cpu())(wanted, x)
    return excess([found], [wanted], weight.dtype)


def router(op: interface.Router, gpu: Gpu, projection: Projection, routing: Routing) -> float:
    count, hidden = projection.weight.shape
    x = normal(projection.weight.dtype, ROWS[-1], hidden)
    reference = REFERENCE.router(moved(projection, CPU), moved(routing, CPU))
    wanted, worst = cases.routed(reference, x, count, routing), 0.0
    copied = x.to(gpu.device).repeat(_copies_past_splitting(gpu), 1)
    for rows in {len(x) // 2, len(x), len(copied)}:  # in small tiles, in large ones, and unsplit
        found = cases.routed(op, copied[-rows:], count, routing)
        # Sums in another order may settle a near tie otherwise, so one token may differ.
        pairs = zip(found[-len(x) :], wanted[-rows:], strict=True)
        worst = max(worst, sorted(excess([a], [b], torch.float16) for a, b in pairs)[-2])
    return worst


def vocabulary(
    op: interface.Vocabulary, gpu: Gpu, table: Weight, logit_scale: float, soft_cap: float | None
) -> float:
    table = table.to(CPU)
    reference = REFERENCE.vocabulary(table, logit_scale, soft_cap)
    token_ids = torch.tensor([0, len(table) // 2, len(table) - 1])
    wanted = torch.zeros(3, table.shape[1], dtype=table.dtype)
    embedded = wanted.to(gpu.device, copy=True)
    op.embed(embedded, token_ids.to(gpu.device))
    reference.embed(wanted, token_ids)
    logits = _project(op.logits, reference.logits, gpu, table, torch.float32, tuned=False)
    return max(logits, excess([embedded], [wanted], table.dtype))


def activation(
    op: interface.Linear, gpu: Gpu, dtype: torch.dtype, width: int, gating: Gating
) -> float:
    def run(op: interface.Linear, device: torch.device) -> list[Tensor]:
        both = normal(dtype, ROWS[-1], 2 * width).to(device)
        op(out := both.new_empty((len(both), width)), both)
        return [out]

    return excess(run(op, gpu.device), run(REFERENCE.activation(dtype, width, gating), CPU), dtype)


def lora(op: interface.Lora, gpu: Gpu, spec: LoraSpec) -> float:
    """With a full rank in the last slot, and a part of one in the first. It empties them again."""
    ranks, tokens = {0: -(-spec.rank // 3), spec.slots - 1: spec.rank}, 37
    token_slots = torch.tensor([-1, *ranks, spec.slots // 2], dtype=torch.int32)
    token_slots = token_slots[torch.arange(tokens) % 7 % len(token_slots)]

    def run(op: interface.Lora, device: torch.device) -> list[Tensor]:
        for slot, rank in ranks.items():
            a, b = normal(spec.dtype, rank, spec.inputs), normal(spec.dtype, 1, spec.outputs, rank)
            op.load(slot, LowRank(a, b[0], (rank * spec.inputs) ** -0.5))
        both = normal(spec.dtype, 1, 1, tokens, spec.outputs + spec.inputs)[0, 0].to(device)
        out, x = both.split([spec.outputs, spec.inputs], dim=1)
        op(out, x, token_slots.to(device))
        for slot in ranks:
            op.load(slot, None)
        return [both]

    return excess(run(op, gpu.device), run(REFERENCE.lora(spec), CPU), spec.dtype)


def sigmoid_gate(
    op: interface.SigmoidGate, gpu: Gpu, dtype: torch.dtype, width: int, gates: int
) -> float:
    def run(op: interface.SigmoidGate, device: torch.device) -> list[Tensor]:
        both = normal(dtype, ROWS[-1], width + gates).to(device)
        op(*both.split([width, gates], dim=1))
        return [both]

    wanted = run(REFERENCE.sigmoid_gate(dtype, width, gates), CPU)
    return excess(run(op, gpu.device), wanted, dtype)


def multi_axis_rope(
    op: interface.MultiAxisRope, gpu: Gpu, spec: AttentionSpec, cos_sin: Tensor, axes: Tensor
) -> float:
    sizes = [spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim]
    positions = torch.arange(ROWS[-1] * interface.ROPE_AXES).view(ROWS[-1], -1) * 7 % len(cos_sin)

    def run(op: interface.MultiAxisRope, device: torch.device) -> list[Tensor]:
        both = normal(spec.dtype, ROWS[-1], sum(sizes)).to(device)
        q, k = both.split(sizes, dim=1)
        op(q, k, positions.to(device))
        return [both]

    wanted = run(REFERENCE.multi_axis_rope(spec, cos_sin.cpu(), axes.cpu()), CPU)
    return excess(run(op, gpu.device), wanted, spec.dtype)


def sampler(op: interface.Sampler, gpu: Gpu) -> float:
    return excess(sample(op, gpu.device), sample(REFERENCE.sampler(), CPU), torch.float32)


def sample(op: interface.Sampler, device: torch.device) -> list[Tensor]:
    """A token under each kind of filter, and the log-softmax."""
    logits = normal(torch.float32, 4, 1000).to(device) * 3
    floats = [[0, 1, 2, 1], [1, 0.8, 1, 1], [0, 0, 0, 0.05]]
    temperature, top_p, min_p = torch.tensor(floats, dtype=torch.float32, device=device)
    top_k, seeds = torch.tensor([[0, 0, 20, 0], [1, 2, 3, 4]], device=device)
    tokens = op.sample(logits, Sampling(temperature, top_k, top_p, min_p, seeds, seeds))
    return [tokens, op.log_softmax(logits)]


def _copies_past_splitting(gpu: Gpu) -> int:
    """Our product splits its inputs only for up to a token on each compute unit."""
    return gpu.compute_units // ROWS[-1] + 1


def _project(
    op: interface.Linear,
    reference: interface.Linear,
    gpu: Gpu,
    weight: Weight,
    dtype: torch.dtype,
    tuned: bool = True,  # a library chooses its kernel by the number of rows
) -> float:
    x = normal(weight.dtype, ROWS[-1], weight.shape[1])
    wanted = torch.empty(len(x), len(weight), dtype=dtype)
    reference(wanted, x)
    x, worst = x.to(gpu.device), 0.0
    for rows in ROWS:
        op(out := x.new_zeros((rows, len(weight)), dtype=dtype), x[:rows])
        worst = max(worst, excess([out], [wanted[:rows]], weight.dtype))
    # A large batch and a prompt get other kernels again. Copies spare the reference their rows.
    units = gpu.compute_units
    larger_steps = {units // 32, units // 2} if tuned else {_copies_past_splitting(gpu)}
    for copies in larger_steps - {0, 1}:  # One copy has just been run.
        out = x.new_zeros((copies, *wanted.shape), dtype=dtype)
        op(out.flatten(0, 1), x.repeat(copies, 1))
        worst = max(worst, excess(out.aminmax(dim=0), [wanted, wanted], weight.dtype))
    return worst
