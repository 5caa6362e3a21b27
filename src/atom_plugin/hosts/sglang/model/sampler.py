"""Our log-softmax and seeded sampling, which no neighbour in the batch can change."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers import sampler as stock
from sglang.srt.runtime_context import get_parallel
from torch import Tensor
from torch.overrides import TorchFunctionMode

from atom_plugin.contract import Sampling
from atom_plugin.hosts.sglang import NAME, seams
from atom_plugin.hosts.sglang.scheduler.logits import markers
from atom_plugin.kernels.interface import NO_TOKEN
from atom_plugin.kernels.selection import backend

_SEEDS = "sampling_seed" if seams.BEFORE_1_0 else "sampling_seeds"
_LARGEST_SEED = 2**63 - 1


class AtomSampler(stock.Sampler):
    """SGLang has already applied penalties, biases and grammars to the logits."""

    marks_broken_rows = True

    def __init__(self) -> None:
        super().__init__()
        self._kernel = backend().sampler()

    def forward(
        self,
        logits_output: Any,
        sampling_info: Any,
        return_logprob: bool,
        top_logprobs_nums: list[int],
        token_ids_logprobs: list[list[int]],
        positions: Tensor,
    ) -> Tensor:
        logits, asked = logits_output.next_token_logits, sampling_info
        sampling = Sampling(
            temperature=temperatures(asked),
            top_k=asked.top_ks,
            top_p=asked.top_ps,
            min_p=asked.min_ps,
            seeds=seeds(asked),
            positions=positions,
            top_p_of_whole=True,
        )
        tokens = self._kernel.sample(logits, sampling)
        broken = tokens == NO_TOKEN
        marked = tokens
        if not logits.is_cpu or broken.any():  # A GPU must not be asked.
            marked = torch.where(broken, markers(logits.amax(dim=-1)), tokens)
            tokens = tokens.clamp(min=0)
        if return_logprob:
            if not stock.SGLANG_RETURN_ORIGINAL_LOGPROB:
                logits = logits / asked.temperatures
            self.output_logprob_processor.compute_logprobs(
                self._kernel.log_softmax(logits), top_logprobs_nums, token_ids_logprobs, tokens
            ).write_output_to(logits_output)
        return marked

    def compute_logprobs_only(self, *args: Any, **kwargs: Any) -> None:
        with OurLogSoftmax():
            super().compute_logprobs_only(*args, **kwargs)


def temperatures(sampling_info: Any) -> Tensor:
    """SGLang spells greedy as top_k=1 at temperature 1."""
    return sampling_info.temperatures.view(-1) * (sampling_info.top_ks > 1)


def seeds(sampling_info: Any) -> Tensor:
    given = getattr(sampling_info, _SEEDS)
    return _random_seeds(len(sampling_info.top_ks)) if given is None else given


def for_rows(sampling_info: Any, owners: Tensor) -> Any:
    """What our sampler reads of it, for rows of logits that belong to these requests."""
    expanded = copy.copy(sampling_info)
    for name in ("temperatures", "top_ks", "top_ps", "min_ps", _SEEDS):
        if (column := getattr(sampling_info, name)) is not None:
            setattr(expanded, name, column[owners])
    return expanded


class OurLogSoftmax(TorchFunctionMode):
    """Inside it, SGLang's logprob code gets our log-softmax in place of torch's."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func in (torch.log_softmax, torch.nn.functional.log_softmax):
            return backend().sampler().log_softmax(args[0])
        return func(*args, **(kwargs or {}))


def install() -> None:
    stock.register_sampler_backend(NAME, AtomSampler)
    if seams.BEFORE_1_0:
        seams.BATCH_SAMPLING.wrap(_with_seeds)
        seams.wrap_unless_handed_over(seams.SEND_REQUEST, _send_with_own_seed)
    else:
        seams.COUNT_TOKENS.wrap(_count_real_tokens)


def _random_seeds(rows: int) -> Tensor:
    """From torch's generator, which --random-seed sets alike on every rank of every replica."""
    return torch.randint(_LARGEST_SEED, (rows,)) ^ (get_parallel().dp_rank or 0)


def _with_seeds(build: Callable[..., Any], cls: type, batch: Any, *args: Any) -> Any:
    sampling_info = build(cls, batch, *args)
    chosen = _random_seeds(len(batch.reqs))
    for row, request in enumerate(batch.reqs):
        if request.sampling_params.sampling_seed is not None:
            chosen[row] = request.sampling_params.sampling_seed
    # SGLang drops a finished request's row with indices that are on the device.
    sampling_info.sampling_seed = chosen.to(sampling_info.temperatures.device, non_blocking=True)
    return sampling_info


def _send_with_own_seed(send: Callable[..., Any], manager: Any, request: Any) -> Any:
    """The n samples of a request share one parameter object, so each leaves it the next seed."""
    shared = request.sampling_params
    if shared.n > 1 and shared.sampling_seed is not None:
        request.sampling_params = copy.copy(shared)
        shared.sampling_seed = (shared.sampling_seed + 1) & _LARGEST_SEED
    return send(manager, request)


def _count_real_tokens(
    count: Callable[..., None], rows: Any, token_ids: Tensor, *args: Any, **kwargs: Any
) -> None:
    count(rows, token_ids.clamp(min=0), *args, **kwargs)
