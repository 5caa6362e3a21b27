"""The self-check of a layer's experts.

The reference runs a few probe tokens through a few experts, the first and last among them. The op
gets those tokens over and over, in a step of each size at which it changes kernel. So the CPU's
work does not grow with the steps, and the device needs the memory of one largest step.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from atom_plugin.kernels import interface
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import ExpertChoice, ExpertWeights, Projection
from atom_plugin.kernels.verify.measure import REFERENCE, ROWS, allowed_error, mapped, normal
from atom_plugin.quantised import InputQuant, Quantised

_PROBES = ROWS[-1]  # a prime, so that no two tiles of a step hold the same tokens
_COMPARED_AT_ONCE = 64 * _PROBES
_NOISE_MARGIN = 2  # times the error that rounding is expected to bring
_MOST_NOISE = 0.25  # so that a result that is half wrong fails, whatever the weights

# Takes some of a step's results, and which probe each is of. Gives each one's excess.
Judge = Callable[[Tensor, Tensor], Tensor]


class GpuExperts(interface.Experts, Protocol):
    token_counts: Sequence[int]  # steps of these sizes, rising, run every kernel that it has
    # If it rounds inputs by rules of its own and not the format's, how coarsely at most.
    own_rounding: InputQuant | None


@dataclass(frozen=True)
class _Probes:
    x: Tensor  # [probes, hidden]
    ids: Tensor  # [probes, slots]
    weights: Tensor  # [probes, slots]
    terms: Tensor  # fp32 [probes, slots, hidden]: what each slot adds to the right result


def experts(op: GpuExperts, gpu: Gpu, weights: ExpertWeights) -> float:
    if op.own_rounding:
        unrounded = _rounding_inputs(weights, None)
        probes = _probes(unrounded, _needing_no_rounding(weights))
        noise = _rounding_noise(weights, probes, op.own_rounding)
        probes = _among_all(probes, weights)
        judge = _within_noise(probes.terms.to(gpu.device), noise)
        return max(float(step.max()) for step in _steps(op, gpu, probes, judge))
    weight = weights.down.weight
    probes = _among_all(_probes(weights, normal(weight.dtype, _PROBES, weight.shape[1])), weights)
    if isinstance(weight, Quantised) and weight.input_quant:
        # An input that falls a hair the other side of a step moves its token by far more than
        # 16 bits do. That is rare, whereas a wrong kernel moves most.
        judge = _within_tolerance(probes.terms.to(gpu.device), torch.bfloat16)
        return max(map(_typical, _steps(op, gpu, probes, judge)))
    judge = _within_tolerance(probes.terms.to(gpu.device), weight.dtype)
    return max(float(step.max()) for step in _steps(op, gpu, probes, judge))


def _steps(op: GpuExperts, gpu: Gpu, probes: _Probes, judge: Judge) -> Iterator[Tensor]:
    """For each of the op's sizes of step, every token's excess."""
    which = torch.arange(op.token_counts[-1], device=gpu.device) % _PROBES
    x, ids, weights = (
        part.to(gpu.device)[which] for part in (probes.x, probes.ids.int(), probes.weights)
    )
    results = torch.empty_like(x)
    for tokens in op.token_counts:
        out = results[:tokens].fill_(torch.nan)
        op(out, x[:tokens], ExpertChoice(weights[:tokens], ids[:tokens], weights[:tokens]))
        pieces = out.split(_COMPARED_AT_ONCE), which[:tokens].split(_COMPARED_AT_ONCE)
        excess = torch.cat([judge(found.float(), of) for found, of in zip(*pieces, strict=True)])
        yield excess.nan_to_num(torch.inf, torch.inf).cpu()


def _typical(excess: Tensor) -> float:
    return float(excess.sort().values[len(excess) // 2] if excess.isfinite().all() else torch.inf)


def _within_tolerance(terms: Tensor, dtype: torch.dtype) -> Judge:
    wanted = terms.sum(1)
    allowed = wanted.abs().amax(-1).clamp(min=1e-2) * allowed_error(dtype)
    return lambda found, of: (found - wanted[of]).abs().amax(-1) / allowed[of]


def _within_noise(terms: Tensor, noise: float) -> Judge:
    """Rounding leaves an error in no particular direction. A slot that is lost or misweighted
    leaves one along its own term, where it shows even among many slots in FP4."""
    wanted, tiny = terms.sum(1), torch.finfo(torch.float32).tiny
    sizes = torch.maximum(wanted.norm(dim=-1), terms.norm(dim=(1, 2))).clamp(min=tiny)
    # The most that can lie along a term, if every term is off by its whole length.
    reach = (terms @ terms.mT).abs().sum(-1).clamp(min=tiny)

    def judge(found: Tensor, of: Tensor) -> Tensor:
        errors = found - wanted[of]
        along = torch.einsum("th,psh->tps", errors, terms)[
            torch.arange(len(of), device=of.device), of
        ]
        worst = torch.maximum(errors.norm(dim=-1) / sizes[of], (along.abs() / reach[of]).amax(-1))
        return worst / (noise * _NOISE_MARGIN)

    return judge


def _rounding_noise(weights: ExpertWeights, probes: _Probes, rounding: InputQuant) -> float:
    """The error that it brings to a result, relative to the result's length."""
    rounded = _outputs(_rounding_inputs(weights, rounding), probes.x, probes.ids)
    errors = rounded * probes.weights[..., None] - probes.terms
    measured = (errors.norm(dim=(1, 2)) / probes.terms.norm(dim=(1, 2))).nan_to_num(0)
    # Where a few features outweigh the rest, one rule can be exact by chance and another not.
    expected = rounding.element.spacing / 4
    return min(max(float(measured.square().mean().sqrt()), expected), _MOST_NOISE)


def _probes(weights: ExpertWeights, x: Tensor) -> _Probes:
    count, slots = len(weights.down.weight), weights.slots
    tried = torch.linspace(count - 1, 0, min(count, slots + 1), dtype=torch.int64)
    ids = tried[(torch.arange(_PROBES)[:, None] + torch.arange(slots)) % len(tried)]
    x = x.clone()
    if any(part.bias is not None for part in (weights.gate, weights.up, weights.down)):
        x[1::3] /= 32  # so that the biases stand out
    if weights.gating.limit < torch.inf:
        x[2::3] *= 8  # so that the clamp is reached
    outputs = _outputs(weights, x, ids)
    # Weights that differ, but let no expert drown another out.
    lengths = outputs.norm(dim=-1)
    evening = (lengths.median(-1, keepdim=True).values / lengths).nan_to_num(1).clamp(1 / 64, 64)
    shares = evening * torch.tensor([1.0, 0.5]).repeat(slots)[:slots]
    shares /= shares.sum(-1, keepdim=True)
    return _Probes(x, ids, shares, outputs * shares[..., None])


def _among_all(probes: _Probes, weights: ExpertWeights) -> _Probes:
    """With the layer's ids. If other ranks hold some of its experts, some slots choose those."""
    if not weights.elsewhere:
        return probes
    slots, held = torch.arange(weights.slots), weights.held
    away = (slots >= len(held)) | ((torch.arange(_PROBES)[:, None] + slots) % 3 == 0)
    others = (held.stop + slots % weights.elsewhere) % weights.total
    ids = torch.where(away, others, probes.ids + held.start)
    return replace(probes, ids=ids, terms=probes.terms.masked_fill(away[..., None], 0))


def _outputs(weights: ExpertWeights, x: Tensor, ids: Tensor) -> Tensor:
    """fp32 [probes, slots, hidden], by the reference, which holds one expert at a time."""
    outputs = torch.empty(*ids.shape, x.shape[1], dtype=torch.float32)
    for expert in ids.unique().tolist():
        probes, slots = (ids == expert).nonzero(as_tuple=True)
        whole = torch.ones(len(probes), 1, dtype=torch.float32)
        out = torch.empty(len(probes), x.shape[1], dtype=torch.float32)
        choice = ExpertChoice(whole, torch.zeros_like(whole, dtype=torch.int32), whole)
        REFERENCE.experts(_only(weights, expert))(out, x[probes], choice)
        outputs[probes, slots] = out
    return outputs


def _only(weights: ExpertWeights, expert: int) -> ExpertWeights:
    return replace(mapped(weights, lambda part: part[expert : expert + 1].cpu()), first=0)


def _needing_no_rounding(weights: ExpertWeights) -> Tensor:
    """Inputs that are powers of two, which every rule for a dynamic scale leaves as they are.

    Only the second product then adds noise. Their peaks differ from one group to the next.
    """
    dtype, hidden = weights.down.weight.dtype, weights.down.weight.shape[1]
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (_PROBES, hidden), generator=generator) * 2 - 1
    exponents = torch.randint(-1, 2, (_PROBES, hidden), generator=generator)
    of_blocks = torch.randint(-1, 1, (_PROBES, hidden), generator=generator)
    return (signs * 2.0 ** (exponents + of_blocks[:, torch.arange(hidden) // 128])).to(dtype)


def _rounding_inputs(weights: ExpertWeights, rounding: InputQuant | None) -> ExpertWeights:
    def changed(part: Projection) -> Projection:
        assert isinstance(part.weight, Quantised)
        return replace(part, weight=replace(part.weight, input_quant=rounding, input_scales=None))

    return replace(
        weights, gate=changed(weights.gate), up=changed(weights.up), down=changed(weights.down)
    )
