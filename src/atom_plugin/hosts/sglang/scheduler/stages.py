"""Keeps SGLang's pipeline from ending a request because other microbatches hold the KV cache."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from sglang.srt.managers.schedule_batch import ScheduleBatch

from atom_plugin.hosts.seams import Seam, fields
from atom_plugin.hosts.sglang.seams import BEFORE_1_0

_MODULE = "sglang.srt.managers.scheduler"
_REASON = "a microbatch's last request must be retracted, not ended"
_RETRACT = Seam(f"{_MODULE}:{'ScheduleBatch.' if BEFORE_1_0 else ''}retract_decode", _REASON)
SEAMS = (
    _RETRACT,
    Seam(f"{_MODULE}:Scheduler.update_running_batch", _REASON, ("batch",)),
    *fields(f"{_MODULE}:Scheduler", "running_mbs mbs", _REASON),
)

_may_wait: ContextVar[tuple] = ContextVar("requests that may wait for room", default=())


def update_batch(scheduler: Any, stock_update: Callable[[Any], Any], batch: ScheduleBatch) -> Any:
    _install()
    others = (each for each in (*scheduler.running_mbs, *scheduler.mbs) if each is not batch)
    if scheduler.chunked_req or any(each and each.reqs for each in others):
        _may_wait.set(tuple(req for req in batch.reqs if not req.to_finish and not req.beam_group))
    try:
        return stock_update(batch)
    finally:
        _may_wait.set(())


@functools.cache
def _install() -> None:
    _RETRACT.wrap(_retract)


def _retract(stock_retract: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """SGLang has freed the KV of a request that it gives up on, just as for a retracted one."""
    retracted, ratio, ended = stock_retract(*args, **kwargs)
    for req in list(ended):
        if req in _may_wait.get() and getattr(req, "resumable_by_reprefill", True):
            req.to_finish = None
            ended.remove(req)
            retracted.append(req)
    return retracted, ratio, ended
