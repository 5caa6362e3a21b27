"""Cures for defects of SGLang. Those under `NEEDED` are fixed in 1.0, and go when 0.5.23 does."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch

from atom_plugin.hosts.seams import Seam, fields

NEEDED = hasattr(ScheduleBatch, "cumulate_penalty_output_tokens")

_PREFILL_LOGPROBS = Seam(
    "sglang.srt.managers.scheduler_components.logprob_result_processor"
    ":SchedulerLogprobResultProcessor.add_logprob_return_values",
    "a request for no tokens must get no token's logprob, whatever shares its batch",
    ("i", "req"),
)
SEAMS: tuple[Seam, ...] = (_PREFILL_LOGPROBS,)
if NEEDED:
    SEAMS += (
        Seam(
            "sglang.srt.sampling.penaltylib:BatchedPenalizerOrchestrator.cumulate_output_tokens",
            "penalties must count the token that is still in flight",
            ("output_ids",),
        ),
        Seam(
            "sglang.srt.managers.scheduler:Scheduler._forward_isolation",
            "penalties must be applied in one order, with or without overlap",
            ("batch", "overlap"),
        ),
        *fields(
            "sglang.srt.layers.logits_processor:LogitsProcessorOutput",
            "input_token_logprobs",
            "a retracted row's are taken out of it",
        ),
    )

_NOTHING = contextlib.nullcontext()


def install() -> None:
    _PREFILL_LOGPROBS.wrap(_omit_unwanted_token)


def _omit_unwanted_token(
    add: Callable[..., int], processor: Any, row: int, req: Any, *args: Any, **kwargs: Any
) -> int:
    """Beside a request that generates, every row of the batch is sampled."""
    count = add(processor, row, req, *args, **kwargs)
    if req.is_prefill_only:
        req.logprob.output_token_logprobs_val.clear()
        req.logprob.output_token_logprobs_idx.clear()
    return count


def exact_penalties(scheduler: Any, batch: ScheduleBatch) -> contextlib.AbstractContextManager:
    """Run `batch` inside this, and neither overlap nor retraction changes a penalty."""
    if not NEEDED or not batch.reqs:
        return _NOTHING
    penalties = batch.sampling_info.penalizer_orchestrator
    speculates = not batch.spec_algorithm.is_none()
    if scheduler.has_our_drafts:  # Our worker counts what it accepts.
        batch.penalizer_orchestrator, batch.cumulate_penalty_output_tokens = penalties, lambda: None
    if batch.forward_mode.is_extend():
        if penalties.is_required:
            _replay_history(batch, slice(None))
        if not speculates:  # Any prefill batch may go on to be the running batch.
            _count_from_relay(scheduler, batch)
    if not scheduler.enable_overlap and not speculates:
        # Otherwise the penalties are applied in the order of a set, which varies from run to run.
        return scheduler._forward_isolation(batch, overlap=False)
    return _NOTHING


def resume_penalties(scheduler: Any, batch: ScheduleBatch) -> None:
    """For a batch that goes straight to decoding, which counts each request's last token."""
    if NEEDED:
        if batch.sampling_info.penalizer_orchestrator.is_required:
            _replay_history(batch, slice(-1))
        _count_from_relay(scheduler, batch)


def _count_from_relay(scheduler: Any, batch: ScheduleBatch) -> None:
    count = functools.partial(_count_relayed_tokens, scheduler, weakref.proxy(batch))
    batch.cumulate_penalty_output_tokens = count


def _count_relayed_tokens(scheduler: Any, batch: ScheduleBatch) -> None:
    """SGLang counts `output_ids[-1]`, which is one token old while a step is in flight."""
    scheduler.schedule_stream.wait_stream(scheduler.forward_stream)
    rows = batch.req_pool_indices[: len(batch.reqs)]  # Any further rows are a search's beams.
    newest = scheduler.future_map.output_tokens_buf[rows]
    batch.sampling_info.penalizer_orchestrator.cumulate_output_tokens(newest)


def _replay_history(batch: ScheduleBatch, counted: slice) -> None:
    """A prefill batch starts with empty penalties, even for a request that it resumes."""
    from sglang.srt.sampling import penaltylib

    penalizers = batch.sampling_info.penalizer_orchestrator.penalizers
    frequency = penalizers[penaltylib.BatchedFrequencyPenalizer]
    presence = penalizers[penaltylib.BatchedPresencePenalizer]
    repetition = penalizers[penaltylib.BatchedRepetitionPenalizer]
    min_tokens = penalizers[penaltylib.BatchedMinNewTokensPenalizer]

    prefill_rows = len(batch.reqs) - len(batch.decoding_reqs or ())
    for row, req in enumerate(batch.reqs[:prefill_rows]):
        if not req.output_ids[counted]:
            continue
        tokens = torch.tensor(req.output_ids[counted], device=batch.device)
        if frequency.is_prepared():
            # Added one by one, so that the sum rounds as it did the first time.
            each = frequency.frequency_penalties[row].expand(len(tokens))
            frequency.cumulated_frequency_penalties[row].scatter_add_(0, tokens, each)
        if presence.is_prepared():
            presence.cumulated_presence_penalties[row, tokens] = presence.presence_penalties[row]
        if repetition.is_prepared():
            factor = repetition.repetition_penalties[row]
            repetition.cumulated_repetition_penalties[row, tokens] = factor
        if min_tokens.is_prepared():
            min_tokens.len_output_tokens[row] = len(tokens)


def drop_logprobs_of_retracted(scheduler: Any, batch: ScheduleBatch, result: Any) -> None:
    """SGLang skips a retracted prefill row, not its prompt logprobs, which the next row gets."""
    if not NEEDED or not batch.return_logprob or not batch.forward_mode.is_extend():
        return
    output = result.logits_output
    if output.input_token_logprobs is None or not any(req.is_retracted for req in batch.reqs):
        return
    output.finalize_input_logprobs()
    count = scheduler.batch_result_processor.logprob_result_processor.calculate_num_input_logprobs
    rows = zip(
        batch.reqs,
        result.extend_input_len_per_req,
        result.extend_logprob_start_len_per_req,
        strict=True,
    )
    kept = [not row[0].is_retracted for row in rows for _ in range(count(*row))]
    output.input_token_logprobs = output.input_token_logprobs[: len(kept)][kept]
