"""Rows of logits that leave nothing to sample, under our sampler or SGLang's own.

None of this reads a tensor on the host, so it makes no GPU wait.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from atom_plugin.hosts.seams import Seam
from atom_plugin.hosts.sglang import seams
from atom_plugin.scheduling.ledger import NAN_TOKEN, NONE_ALLOWED_TOKEN

_MASK = Seam(
    "sglang.srt.constrained.base_grammar_backend:GrammarMask.apply",
    "a grammar that has ended must be let stop, whatever min_new_tokens says",
    ("logits",),
)
SEAMS = (
    _MASK,
    Seam(
        "sglang.srt.model_executor.model_runner:ModelRunner.sample",
        "rows that leave nothing to sample are marked there",
        ("logits_output", "forward_batch"),
    ),
    Seam(
        "sglang.srt.layers.sampler:Sampler.forward",
        "such rows would crash SGLang's own sampler",
        ("logits_output",),
    ),
    Seam(
        "sglang.srt.sampling.sampling_batch_info:SamplingBatchInfo."
        + ("acc_additive_penalties" if seams.BEFORE_1_0 else "penalties"),
        "only a batch with penalties can have min_new_tokens",
    ),
)

_unpenalised: ContextVar[Tensor | None] = ContextVar("unpenalised", default=None)


def markers(peaks: Tensor) -> Tensor:
    """The ledger's marker for each row, given that its largest logit is not finite."""
    return torch.where(peaks == -torch.inf, NONE_ALLOWED_TOKEN, NAN_TOKEN)


def mark_broken_rows(runner: Any) -> None:
    """Have SGLang's sampler do as ours does. It would pick some token for such a row, or crash."""
    stock_sample, stock_forward = runner.sample, runner.sampler.forward
    peaks: list[Tensor] = []

    def forward(logits_output: Any, *args: Any, **kwargs: Any) -> Tensor:
        logits = logits_output.next_token_logits  # with penalties, biases and grammars applied
        peaks[:] = [logits.amax(dim=-1)]
        logits.masked_fill_(~peaks[0].isfinite()[:, None], 0)
        return stock_forward(logits_output, *args, **kwargs)

    # The markers come last, since SGLang indexes its tables with what the sampler returns.
    def sample(*args: Any, **kwargs: Any) -> Tensor:
        peaks.clear()
        tokens = stock_sample(*args, **kwargs)
        if not peaks:  # SGLang 1.0 has paths that go round its sampler.
            return tokens
        return torch.where(peaks[0].isfinite(), tokens, markers(peaks[0]).to(tokens.dtype))

    runner.sample, runner.sampler.forward = sample, forward


def let_grammars_stop(runner: Any) -> None:
    """A grammar that has ended allows only stop tokens, which `min_new_tokens` may still forbid."""
    if not hasattr(_MASK.resolve(), "__wrapped__"):
        _MASK.wrap(_apply_mask)
    stock_sample = runner.sample

    def sample(logits_output: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        asked = forward_batch.sampling_info
        has_both = bool(asked.grammars) and has_penalties(asked)
        with grammars_may_stop(logits_output.next_token_logits, has_both):
            return stock_sample(logits_output, forward_batch, *args, **kwargs)

    runner.sample = sample


@contextlib.contextmanager
def grammars_may_stop(logits: Tensor, has_grammar_and_penalties: bool) -> Iterator[None]:
    """Apply penalties and then a grammar's mask to `logits` inside this."""
    if has_grammar_and_penalties:
        _unpenalised.set(logits.clone())
    try:
        yield
    finally:
        _unpenalised.set(None)


def has_penalties(sampling_info: Any) -> bool:
    if seams.BEFORE_1_0:
        return sampling_info.acc_additive_penalties is not None
    return sampling_info.penalties is not None


def _apply_mask(apply: Callable[[Any, Tensor], None], mask: Any, logits: Tensor) -> None:
    apply(mask, logits)
    if (unpenalised := _unpenalised.get()) is not None:
        apply(mask, unpenalised)
        none_left = logits.amax(dim=-1, keepdim=True) == -torch.inf
        torch.where(none_left, unpenalised, logits, out=logits)
