"""Takes the cost out of overlap scheduling on a CPU, where a step has run once it is launched."""

import contextlib
from typing import Any

from sglang.srt.managers.schedule_batch import Req, ScheduleBatch

from atom_plugin.hosts.seams import Seam, fields

_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_NO_STREAMS = "a CPU has no streams"
SEAMS = (
    Seam(f"{_SCHEDULER}.record_batch_in_overlap", f"{_NO_STREAMS} to keep it for", ("batch",)),
    Seam(f"{_SCHEDULER}._copy_result_to_cpu", "it is there already", ("batch_result", "batch")),
    Seam(
        f"{_SCHEDULER}._copy_auxiliary_output_to_cpu",
        "it is all that a result needs without overlap",
        ("batch", "result"),
    ),
    *fields(_SCHEDULER, "forward_stream_ctx batch_record_buf", _NO_STREAMS),
    *fields("sglang.srt.managers.utils:GenerationBatchResult", "copy_done", _NO_STREAMS),
)


def drop_stream_work(scheduler: Any) -> None:
    """SGLang would switch streams, keep each field of a batch for them, and copy the result."""

    def record(batch: ScheduleBatch) -> None:
        scheduler.batch_record_buf[scheduler.batch_record_ct] = [batch]  # SGLang may add to it.

    def copy_result(result: Any, batch: ScheduleBatch) -> None:
        result.copy_done = None
        scheduler._copy_auxiliary_output_to_cpu(batch, result)

    scheduler.forward_stream_ctx = contextlib.nullcontext()
    scheduler.record_batch_in_overlap, scheduler._copy_result_to_cpu = record, copy_result


def may_end_a_request(batch: ScheduleBatch, result: Any, steps_in_flight: int) -> bool:
    """Such a decode step should land before another is run. A wrong guess costs only time."""
    if result.next_token_ids is None:  # A grammar's step is sampled later.
        return False
    rows = zip(batch.reqs, result.next_token_ids.tolist(), strict=False)
    return any(_may_end(req, token, steps_in_flight) for req, token in rows)


def _may_end(req: Req, token: int, steps_in_flight: int) -> bool:
    asked = req.sampling_params
    if len(req.output_ids) + steps_in_flight >= asked.max_new_tokens or asked.stop_strs:
        return True
    stops = token in (req.eos_token_ids or ()) or token in (asked.stop_token_ids or ())
    return stops and not asked.ignore_eos
