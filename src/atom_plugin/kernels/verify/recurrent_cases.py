"""A gated delta net's problems, for the self-check, `check-kernels` and the tests."""

from collections.abc import Sequence

import torch
from torch import Tensor

from atom_plugin.contract import Batch, DeltaNetSpec, Limits, RecurrentCache
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import Backend, DeltaNet, DeltaNetWeights
from atom_plugin.kernels.verify.measure import CPU, REFERENCE, excess, moved, normal

Steps = Sequence[Sequence[tuple[int, int]]]  # each sequence's cached tokens, and its new ones


def ragged_steps(drafts: int) -> Steps:
    """A prefill in chunks, an idle sequence, and drafts that are rejected, halved and accepted."""
    width = 1 + drafts
    return [
        [(0, 37), (0, 1), (0, 0), (0, 9)],
        [(37, width), (1, width), (0, 2), (9, width)],
        [(38, 1), (1 + width, 11), (2, 1), (10 + drafts // 2, width)],
    ]


def random_weights(spec: DeltaNetSpec) -> DeltaNetWeights:
    """From heads that keep nearly all to heads that keep nothing."""
    return DeltaNetWeights(
        conv_weight=normal(torch.float32, spec.conv_width, spec.channels) / 2,
        decay_rate=torch.logspace(-3, 2, spec.value_heads),
        dt_bias=normal(torch.float32, spec.value_heads),
        norm_weight=1 + normal(torch.float32, spec.value_dim) / 4,
        eps=1e-3,
    )


def run_steps(op: DeltaNet, device: torch.device, spec: DeltaNetSpec, steps: Steps) -> list[Tensor]:
    """Each step's output, from slots that lie apart and start as NaN."""
    sequences, most = len(steps[0]), max(sum(new for _, new in step) for step in steps)
    shape = sequences + 1, spec.slot_size + 16
    memory = torch.full(shape, torch.nan, dtype=torch.float32, device=device)
    cache, table = RecurrentCache(memory[:, : spec.slot_size]), torch.arange(sequences, 0, -1)
    plan, outputs = op.new_plan(Limits(most, sequences, 2**20)), []
    inputs = normal(spec.dtype, len(steps), most, spec.input_size).to(device)
    for step, x in zip(steps, inputs, strict=True):
        cached, new = torch.tensor(step).unbind(dim=1)
        starts = torch.cat([new.new_zeros(1), new.cumsum(0)])
        positions = torch.cat([torch.arange(first, first + count) for first, count in step])
        indices = starts, cached + new, positions, table[:, None], positions
        query_start, seq_lens, positions, block_table, slots = (i.to(device) for i in indices)
        on_cpu = int(new.max()), starts, cached + new
        plan.update(Batch(query_start, seq_lens, positions, block_table, slots, *on_cpu))
        outputs.append(x.new_zeros((len(positions), spec.value_size)))
        op.run(outputs[-1], x[: len(positions)], cache, plan)
    return outputs


def case(backend: Backend, spec: DeltaNetSpec, steps: Steps) -> list[Tensor]:
    op = backend.delta_net(spec, moved(random_weights(spec), backend.device))
    return run_steps(op, backend.device, spec, steps)


def delta_net(op: DeltaNet, gpu: Gpu, spec: DeltaNetSpec, weights: DeltaNetWeights) -> float:
    """The self-check, as in self_check.py."""
    steps, reference = ragged_steps(spec.max_drafts), REFERENCE.delta_net(spec, moved(weights, CPU))
    wanted = run_steps(reference, CPU, spec, steps)
    return excess(run_steps(op, gpu.device, spec, steps), wanted, spec.dtype)
