"""The problems that `check-kernels` sets, and how a back end's answer is judged and timed."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from atom_plugin.contract import AttentionSpec, DeltaNetSpec
from atom_plugin.kernels.interface import Backend, Gating, LoraSpec, Routing, Unsupported
from atom_plugin.kernels.reference.backend import ReferenceBackend
from atom_plugin.kernels.verify import (
    attention_check,
    cases,
    paged_cases,
    recurrent_cases,
    self_check,
)

_PAGINGS = {
    "vLLM": paged_cases.VLLM_PAGING,
    "SGLang": paged_cases.Paging(16, interleaved=False, index_dtype=torch.int64),
    "pages of 1": paged_cases.SGLANG_PAGING,
}
_RAGGED = [(0, 9), (140, 1), (5, 0), (30, 3)]
_FACTORIES = (
    "norm",
    "linear",
    "gated_linear",
    "head_linear",
    "indexer",
    "router",
    "experts",
    "vocabulary",
    "attention",
    "delta_net",
    "lora",
    "sampler",
)
_SHOWN_AS = {"rotate_and_cache": "rotary", "select": "indexer"}


@dataclass(frozen=True)
class Result:
    verdict: str
    failed: bool = False
    error: float | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Problem:
    op: str  # the call that is timed
    name: str
    tolerance: float
    case: Callable[[Backend], Sequence[Tensor]]

    def run(self, backends: Sequence[Backend]) -> Iterator[Result]:
        wanted = self.case(ReferenceBackend())
        for backend in backends:
            calls: dict[str, Callable[[], Any]] = {}
            try:
                error = cases.error(self.case(cast(Backend, _Recorder(backend, calls))), wanted)
                seconds = _time(calls[self.op], backend.device)
            except Unsupported as reason:
                yield Result(f"not covered: {reason}")
            except Exception as failure:  # the table is there to report it
                yield Result(f"FAILED: {' '.join(repr(failure).split())[:200]}", failed=True)
            else:
                wrong = error > self.tolerance
                yield Result("WRONG" if wrong else "ok", wrong, error, seconds)


def problems(dtype: torch.dtype, full_size: bool) -> list[Problem]:
    """Awkward small shapes, then those of an 8B Llama."""
    found = []

    def add(op: str, name: str, case: Callable[..., Sequence[Tensor]], *arguments: Any) -> None:
        found.append(Problem(op, name, cases.TOLERANCE[dtype], lambda b: case(b, *arguments)))

    sizes = [(5, 72, 40, 307), *[(t, 4096, 14336, 32000) for t in (1, 256) if full_size]]
    for tokens, hidden, inner, entries in sizes:
        rows = f"{tokens} x {hidden}"
        add("norm", rows, cases.norm, dtype, tokens, hidden, True)
        for op, gated in (("linear", False), ("gated_linear", True)):
            shape = tokens, hidden, inner
            add(op, f"{rows} -> {inner}", cases.linear, dtype, *shape, hidden < 100, gated)
        adapters = LoraSpec(4, 16, inner, hidden, dtype)
        add("lora", f"{rows} -> {inner}, 4 of rank 16", cases.lora, adapters, tokens)
        add("logits", f"{rows} -> {entries}", cases.vocabulary, dtype, tokens, entries, hidden)

    grouped = Routing(
        4, scale=2.5, correction_bias=torch.linspace(0, 0.2, 32), n_group=4, topk_group=2
    )
    for name, routing in {"softmax": Routing(4), "grouped sigmoid": grouped}.items():
        add("router", f"4 of 32, {name}", cases.router, dtype, 5, 72, 32, routing)
    add("experts", "2 of 5, clamped", cases.experts, dtype, 5, 72, 40, 5, 2, Gating(1.7, 1.5, 1))
    for tokens in (1, 256) if full_size else ():
        add(
            "experts",
            f"{tokens} x 2048 -> 768, 8 of 32",
            cases.experts,
            dtype,
            tokens,
            2048,
            768,
            32,
            8,
        )

    for shape in [(5, 256, 40), *[(t, 4096, 14336) for t in (1, 256) if full_size]]:
        for name, coding in cases.CODINGS.items():
            bound = cases.TOLERANCE[dtype]
            if coding.has_integer_weights:
                bound = max(bound, cases.TOLERANCE[torch.float16])
            case = functools.partial(_quantised_linear, dtype, shape, coding)
            found.append(Problem("linear", "{} x {} -> {}, ".format(*shape) + name, bound, case))
    add("head_linear", "5 x 3 x 40 -> 24", cases.head_linear, dtype, 5, 3, 40, 24)
    for heads, rank, index_topk, step in [
        (16, 32, 20, _RAGGED),
        *[(16, 512, 2048, [(8191, 1)])] * full_size,
    ]:
        dense = AttentionSpec(heads, 1, rank + min(rank, 64), 0.1, dtype, latent=rank)
        for name, spec in {
            "latent": dense,
            "sparse": replace(dense, index_topk=index_topk),
        }.items():
            add("attention", f"{name}, {rank} wide", _attend, spec, step, paged_cases.VLLM_PAGING)
        index = AttentionSpec(2 * heads, 1, rank // 4, 1.0, dtype, latent=0, index_topk=index_topk)
        found.append(
            Problem("indexer", f"top {index_topk}", 0, functools.partial(_select, index, step))
        )

    small = AttentionSpec(2, 1, 32, 0.2, dtype)
    for host, paging in _PAGINGS.items():
        add("attention", f"ragged, {host}", _attend, small, _RAGGED, paging)
    add(
        "attention",
        "FP8 cache",
        _attend,
        replace(small, fp8=True),
        _RAGGED,
        paged_cases.VLLM_PAGING,
    )
    windowed = AttentionSpec(3, 1, 80, 0.1, dtype, sliding_window=20)
    add("attention", "window, heads of 80", _attend, windowed, _RAGGED, paged_cases.VLLM_PAGING)
    add(
        "attention",
        "sinks",
        paged_cases.attention,
        small,
        _RAGGED,
        paged_cases.VLLM_PAGING,
        None,
        0,
        True,
    )
    add("rotary", "ragged, vLLM", _attend, small, _RAGGED, paged_cases.VLLM_PAGING)
    if full_size:
        llama = AttentionSpec(32, 8, 128, 128**-0.5, dtype)
        steps = {
            "prefill of 1024": [(0, 1024)],
            "1 decode at 8192": [(8191, 1)],
            "96 decodes at 256": [(255, 1)] * 96,
        }
        for host in ("vLLM", "SGLang"):
            for name, step in steps.items():
                add("attention", f"{name}, {host}", _attend, llama, step, _PAGINGS[host])
        add("rotary", "prefill of 1024, vLLM", _attend, llama, [(0, 1024)], paged_cases.VLLM_PAGING)
    recurrent = DeltaNetSpec(1, 2, 20, 40, 4, dtype, max_drafts=2)
    add("delta_net", "ragged", recurrent_cases.case, recurrent, recurrent_cases.ragged_steps(2))
    if full_size:
        qwen = DeltaNetSpec(16, 32, 128, 128, 4, dtype)
        for name, step in {"prefill of 1024": [(0, 1024)], "64 decodes": [(0, 1)] * 64}.items():
            add("delta_net", f"{name}, 32 heads", recurrent_cases.case, qwen, [step])
    found.append(Problem("log_softmax", "4 x 1000, with sampling", 1e-5, _sample))
    return found


def _attend(backend: Backend, spec: AttentionSpec, *step: Any) -> list[Tensor]:
    return attention_check.attend(backend.attention(spec), backend.device, spec, *step)


def _select(spec: AttentionSpec, step: Any, backend: Backend) -> list[Tensor]:
    return [paged_cases.selection(backend.indexer(spec), backend.device, spec, step)]


def _quantised_linear(
    dtype: torch.dtype, shape: tuple[int, int, int], coding: cases.Coding, backend: Backend
) -> list[Tensor]:
    return cases.linear(backend, dtype, *shape, bias=True, coding=coding)


def _sample(backend: Backend) -> list[Tensor]:
    return self_check.sample(backend.sampler(), backend.device)


class _Recorder:
    """Stands for a back end or an op, and keeps the last call of each kind so it can be timed."""

    def __init__(self, target: Any, calls: dict[str, Callable[[], Any]], name: str = "") -> None:
        self._target, self._calls, self._name = target, calls, name

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        if name in _FACTORIES:
            return lambda *args, **named: _Recorder(found(*args, **named), self._calls, name)
        shown = self._name if name == "run" else name
        return _Recorder(found, self._calls, shown) if callable(found) else found

    def __call__(self, *arguments: Any) -> Any:
        call = functools.partial(self._target, *arguments)
        self._calls[_SHOWN_AS.get(self._name, self._name)] = call
        return call()


def _time(call: Callable[[], Any], device: torch.device) -> float:
    if device.type == "cuda":
        from triton.testing import do_bench_cudagraph

        # In a graph, as it is served. So an op that cannot be captured fails here.
        return do_bench_cudagraph(call, return_mode="median") / 1e3
    start, runs = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.02 or not runs:
        call()
        runs += 1
    return elapsed / runs
