"""Gives each op to the first GPU back end that covers it and gets it right."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec, DeltaNetSpec, KVCache
from atom_plugin.errors import AtomError
from atom_plugin.kernels import interface
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import (
    SILU,
    Backend,
    DeltaNetWeights,
    ExpertWeights,
    Gating,
    LoraSpec,
    Projection,
    Routing,
    Unsupported,
)
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.kernels.verify import attention_check, experts_check, recurrent_cases, self_check
from atom_plugin.kernels.verify.measure import moved
from atom_plugin.log import logger
from atom_plugin.quantised import Element, Quantised, Weight

_CHECKED_IN = {
    "attention": attention_check,
    "indexer": attention_check,
    "experts": experts_check,
    "delta_net": recurrent_cases,
}
_BUG_REPORT = "`atom-plugin check-kernels` prints what a bug report needs"
# Some of AITER's assertions call abort(), which nothing can catch.
_LAST_WORDS = "atom: checking aiter's %s. If the process dies here, set ATOM_BACKEND=triton"


@dataclass(frozen=True)
class KernelChoice:
    backend: Backend
    passed_over: tuple[str, ...]  # why each back end before it was not taken


class _Made(NamedTuple):
    """How an op with a cache was made."""

    kind: str
    arguments: Sequence[Any]


class CheckedBackend(Backend):
    """Chooses once for each op and shape. What it returns is the back end's own op, unwrapped."""

    def __init__(self, backends: Sequence[Backend], gpu: Gpu, forced: bool) -> None:
        self._backends, self._gpu, self._forced = backends, gpu, forced
        self.name, self.isa, self.device = backends[0].name, gpu.arch, gpu.device
        self.choices: dict[str, KernelChoice] = {}
        self._paged: dict[object, _Made] = {}

    def norm(
        self, weight: Tensor, eps: float, bias: Tensor | None = None, weight_offset: float = 0.0
    ) -> interface.Norm:
        return self._choose("norm", weight, eps, bias, weight_offset)

    def quantising_norm(
        self, linear: interface.Linear, weight: Tensor, eps: float
    ) -> interface.Norm:
        if getattr(linear, "quantiser", None) is None:
            return self.norm(weight, eps)
        return self._choose("quantising_norm", linear, weight, eps)

    def linear(self, projection: Projection) -> interface.Linear:
        return self._choose("linear", projection)

    def gated_linear(
        self, gate: Projection, up: Projection, gating: Gating = SILU
    ) -> interface.Linear:
        return self._choose("gated_linear", gate, up, gating)

    def activation(self, dtype: torch.dtype, width: int, gating: Gating) -> interface.Linear:
        return self._choose("activation", dtype, width, gating)

    def lora(self, spec: LoraSpec) -> interface.Lora:
        return self._choose("lora", spec)

    def input_rounding(self, like: Quantised) -> interface.Linear:
        return self._choose("input_rounding", like)

    def head_linear(self, weight: Tensor) -> interface.Linear:
        return self._choose("head_linear", weight)

    def router(self, projection: Projection, routing: Routing) -> interface.Router:
        return self._choose("router", projection, routing)

    def experts(self, weights: ExpertWeights) -> interface.Experts:
        return self._choose("experts", weights)

    def vocabulary(
        self, table: Weight, logit_scale: float = 1.0, soft_cap: float | None = None
    ) -> interface.Vocabulary:
        return self._choose("vocabulary", table, logit_scale, soft_cap)

    def attention(self, spec: AttentionSpec, sinks: Tensor | None = None) -> interface.Attention:
        return self._choose_paged("attention", spec, sinks)

    def indexer(self, spec: AttentionSpec) -> interface.Indexer:
        return self._choose_paged("indexer", spec)

    def delta_net(self, spec: DeltaNetSpec, weights: DeltaNetWeights) -> interface.DeltaNet:
        return self._choose("delta_net", spec, weights)

    def sigmoid_gate(self, dtype: torch.dtype, width: int, gates: int) -> interface.SigmoidGate:
        return self._choose("sigmoid_gate", dtype, width, gates)

    def multi_axis_rope(
        self, spec: AttentionSpec, cos_sin: Tensor, axes: Tensor
    ) -> interface.MultiAxisRope:
        return self._choose("multi_axis_rope", spec, cos_sin, axes)

    def for_cache(self, op: interface.PagedOp, cache: KVCache) -> interface.PagedOp:
        """Checks again, on the cache itself, and leaves it as it was."""
        kind, arguments = made = self._paged[op]
        at_load = _problem(kind, arguments)
        problem = f"{at_load} on {_describe(cache.keys)} by {list(cache.keys.stride())}"
        if problem not in self.choices:
            rest = self._backends[self._backends.index(self.choices[at_load].backend) :]
            with torch.inference_mode():  # in which a host may have made the cache
                names = self._first_right(problem, rest, kind, arguments, cache).kernels(cache)
            logger.info("atom: %s: prefill runs on %s; decode runs on %s", problem, *names)
        op = self._make(self.choices[problem].backend, kind, arguments)
        self._paged[op] = made
        return op

    def sampler(self) -> interface.Sampler:
        return self._choose("sampler")

    def _choose_paged(self, kind: str, *arguments: Any) -> Any:
        op = self._choose(kind, *arguments)
        self._paged[op] = _Made(kind, arguments)
        return op

    def _choose(self, kind: str, *arguments: Any) -> Any:
        problem = _problem(kind, arguments)
        if problem in self.choices:
            return self._make(self.choices[problem].backend, kind, arguments)
        # These of the reference's read back from the device, which no graph can hold.
        reads_back = kind in ("attention", "indexer", "experts", "delta_net")
        last_resort = [] if reads_back else [ReferenceBackend(self.device)]
        op = self._first_right(problem, [*self._backends, *last_resort], kind, arguments)
        choice = self.choices[problem]
        why = f" ({'; '.join(choice.passed_over)})" if choice.passed_over else ""
        if self.device.type != "meta":  # A dry run reports for itself, and may use a stand-in.
            logger.info("atom: %s runs on %s%s", problem, choice.backend.name, why)
        return op

    def _make(self, backend: Backend, kind: str, arguments: Sequence[Any]) -> Any:
        return getattr(backend, kind)(*(moved(argument, self.device) for argument in arguments))

    def _first_right(
        self,
        problem: str,
        backends: Sequence[Backend],
        kind: str,
        arguments: Sequence[Any],
        cache: KVCache | None = None,
    ) -> Any:
        passed_over: list[str] = []
        for backend in backends:
            try:
                op = self._make(backend, kind, arguments)
            except Unsupported as reason:
                passed_over.append(f"{backend.name}: {reason}")
                continue
            if backend.name == "aiter" and self.device.type == "cuda":
                logger.info(_LAST_WORDS, problem)
            fault = self._fault(kind, op, arguments if cache is None else [*arguments, cache])
            if fault is None:
                self.choices[problem] = KernelChoice(backend, tuple(passed_over))
                return op
            failure = f"{backend.name}'s {problem} failed its self-check: {fault}"
            if self._forced:
                raise AtomError(f"{failure}. Unset ATOM_BACKEND to replace it. {_BUG_REPORT}")
            logger.warning("atom: %s. The next back end takes over. %s", failure, _BUG_REPORT)
            passed_over.append(f"{backend.name}: {fault}")
        raise AtomError(f"no kernel for {problem}: {'; '.join(passed_over)}")

    def _fault(self, kind: str, op: Any, arguments: Sequence[Any]) -> str | None:
        if self.device.type == "meta":
            return None  # a dry run, in which nothing can run
        try:
            with torch.device("cpu"):  # the hosts load a model with the GPU as the default
                excess = getattr(_CHECKED_IN.get(kind, self_check), kind)(op, self._gpu, *arguments)
        except (MemoryError, torch.OutOfMemoryError):
            raise  # no fault of the kernel's
        except Exception as error:  # a kernel is compiled, and so can fail, on its first call
            return f"it raised {type(error).__name__}: {error}"
        return None if excess <= 1 else f"its error is {excess:.3g} times what is allowed"


def _problem(kind: str, arguments: Sequence[Any]) -> str:
    return f"{kind}({', '.join(map(_describe, arguments))})"


def _describe(argument: Any) -> str:
    if isinstance(argument, Projection):
        scaled = "" if argument.scale == 1 else " scaled"
        return _describe(argument.weight) + ("" if argument.bias is None else " with bias") + scaled
    if isinstance(argument, Quantised):
        input_quant = argument.input_quant
        inputs = _describe(input_quant) if input_quant else argument.dtype
        static = "" if argument.input_scales is None else ", static"
        matrix = f"{argument.element.name}{list(argument.shape)} by {argument.group}"
        return f"{matrix} ({inputs}{static}{_int4_details(argument)})"
    if isinstance(argument, Tensor):
        return f"{str(argument.dtype).removeprefix('torch.')}{list(argument.shape)}"
    if quantiser := getattr(argument, "quantiser", None):
        return str(quantiser)
    if is_dataclass(argument):
        names = (field.name for field in fields(argument) if field.repr)
        return ", ".join(f"{name}={_describe(getattr(argument, name))}" for name in names)
    return str(argument)


def _int4_details(weight: Quantised) -> str:
    """Each of these makes another kernel, which needs a check of its own."""
    if weight.element is not Element.INT4:
        return ""
    details = f", {str(weight.scales.dtype).removeprefix('torch.')} scales"
    if weight.zero_points is not None:
        details += ", zero points"
    if weight.input_order:
        details += f", reordered to {weight.stored_columns}"
    return details
