"""Where the model runs inside the engine's loop, a step would wait there for the one after it.

That delays a request's first and last token, and runs a request that has stopped once more. So
the scheduler plans nothing while such a step is in flight.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from atom_plugin.hosts.vllm import seams


@functools.cache
def install() -> None:
    """In the engine's process, before the engine chooses its step function."""
    seams.ASYNC_STEP.wrap(_step)


def _step(stock_step: Callable[[Any], Any], core: Any) -> Any:
    scheduler = core.scheduler
    if not getattr(scheduler, "computes_inline", False):
        return stock_step(core)
    if scheduler.awaited_step is not None:
        # Told that no model ran, the engine would take itself for idle, and sleep.
        return stock_step(core)[0], True
    result = stock_step(core)
    if core.batch_queue:
        future, newest, _ = core.batch_queue[0]
        output = future.result() if future.done() and not future.exception() else None
        if output and _may_end_a_request(output, scheduler.requests, scheduler.max_model_len):
            scheduler.awaited_step = newest
    return result


def _may_end_a_request(
    output: ModelRunnerOutput, requests: Mapping[str, Request], context: int
) -> bool:
    """A wrong guess costs only time."""
    rows = output.sampled_token_ids or ()  # none at all from a pooling model
    for request_id, tokens in zip(output.req_ids, rows, strict=False):
        if not tokens or (request := requests.get(request_id)) is None:
            continue
        asked, length = request.sampling_params, request.num_computed_tokens + 1
        if (
            length >= min(request.num_prompt_tokens + request.max_tokens, context)
            or tokens[-1] == asked.eos_token_id
            or tokens[-1] in asked.stop_token_ids
            or asked.stop  # Only the API server can tell, once it has the token.
        ):
            return True
    return False
