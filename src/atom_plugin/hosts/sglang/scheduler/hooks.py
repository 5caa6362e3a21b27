"""Puts our scheduler in the place of SGLang's."""

from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel

from atom_plugin import activation
from atom_plugin.hosts import report, stopping
from atom_plugin.hosts.seams import Seam, fields
from atom_plugin.hosts.sglang import HOST
from atom_plugin.hosts.sglang.scheduler import (
    AtomScheduler,
    inline,
    liveness,
    logits,
    repairs,
    stages,
)
from atom_plugin.hosts.sglang.seams import BEFORE_1_0

_CLASS = "sglang.srt.managers.scheduler.Scheduler"
_REQUEST = "sglang.srt.managers.schedule_batch:Req"
_STOCK = "sglang.srt.managers.scheduler:Scheduler"

SEAMS: tuple[Seam, ...] = (
    Seam(f"{_STOCK}.run_batch", "placeholders are reserved there", ("batch",)),
    Seam(f"{_STOCK}.process_batch_result", "output is ruled on there", ("batch", "result")),
    Seam(f"{_STOCK}._add_request_to_queue", "a retracted request passes through it", ("req",)),
    Seam(f"{_STOCK}.send_abort_output", "a queued request ends there", ("abort_req", "req")),
    Seam(
        f"{_STOCK}._relay_forward_payload",
        "the token that marks a failed row must not reach the model",
        ("batch", "future_indices", "batch_result"),
    ),
    Seam(f"{_STOCK}.get_next_batch_to_run", "a first or last token is delivered before it"),
    Seam(
        f"{_STOCK}.get_new_batch_prefill",
        "decode rows must not starve a chunked prompt",
        ("running_batch",),
    ),
    Seam(
        "sglang.srt.managers.overlap_utils:FutureMap._resolve_spec_extras",
        "our speculative worker needs nothing relayed",
    ),
    Seam(f"{_STOCK}.get_new_prebuilt_batch", "a transferred request's penalties start there"),
    Seam(f"{_STOCK}.on_idle", "an idle engine reports that it is alive from there"),
    Seam(f"{_STOCK}.get_init_info", "the scheduler in use is verified there"),
    *fields(
        _REQUEST,
        "to_finish discard_output_reason finished_len skip_radix_cache_insert",
        "a request is failed through it",
    ),
    *fields(_REQUEST, "is_retracted", "a dropped row is hidden through it"),
    *fields(_STOCK, "is_mixed_chunk", "decode rows must not starve a chunked prompt"),
    *fields(
        "sglang.srt.managers.utils:GenerationBatchResult",
        "next_token_ids",
        "the marker of a failed row is taken out of it",
    ),
)
if BEFORE_1_0:
    SEAMS += fields(_REQUEST, "inflight_middle_chunks", "a missing slot is back-filled through it")
else:
    SEAMS += fields(
        "sglang.srt.managers.schedule_batch:ScheduleBatch",
        "chunked_req",
        "a missing slot is back-filled through it",
    )
    SEAMS += (Seam(f"{_STOCK}.still_in_batch", "a dropped row is hidden there", ("req",)),)


def install() -> None:
    HOST.check(
        (*SEAMS, *inline.SEAMS, *repairs.SEAMS, *liveness.SEAMS, *logits.SEAMS, *stages.SEAMS)
    )
    HookRegistry.register(_CLASS, AtomScheduler, HookType.REPLACE)
    HookRegistry.register(f"{_CLASS}.get_init_info", _verify, HookType.BEFORE)
    liveness.install()
    repairs.install()


@stopping.exit_on_refusal()
def _verify(scheduler: Scheduler) -> None:
    report.require_ours("scheduler", type(scheduler), AtomScheduler)
    parallel = get_parallel()
    is_first = not (parallel.tp_rank or parallel.pp_rank or parallel.dp_rank)
    if activation.mode() == "scheduler" and is_first:
        report.announce(HOST, scheduler=AtomScheduler.__name__)
