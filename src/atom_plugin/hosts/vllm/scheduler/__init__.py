"""vLLM's scheduler, acting on the ledger's rulings. It runs on any platform, under any model."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from atom_plugin import activation
from atom_plugin.errors import AtomError
from atom_plugin.hosts import report, stopping
from atom_plugin.hosts.vllm import HOST, seams
from atom_plugin.hosts.vllm.scheduler import (
    decode_shortcut,
    early_landing,
    kv_blocks,
    liveness,
    nan_counts,
    remote_kv,
)
from atom_plugin.log import logger
from atom_plugin.scheduling.ledger import DELIVER, NAN_TOKEN, Action, Ledger, Ruling


class AtomScheduler(AsyncScheduler):
    @stopping.exit_on_refusal()
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.vllm_config
        if config.model_config.is_diffusion:
            raise AtomError("the scheduler does not support diffusion models")
        if config.parallel_config.enable_fault_tolerance:  # It discards steps without landing them.
            raise AtomError("the scheduler does not support --enable-fault-tolerance")
        self.ledger: Ledger[Request] = Ledger()
        self._is_async = bool(config.scheduler_config.async_scheduling)
        self._samples = config.model_config.runner_type != "pooling" and not self.is_mm_encoder_only
        self.computes_inline = (
            config.device_config.device_type == "cpu"
            and config.parallel_config.distributed_executor_backend == "uni"
            and config.parallel_config.data_parallel_size == 1  # Replicas must keep in step.
        )
        self.awaited_step: SchedulerOutput | None = None  # Nothing is planned until it lands.
        if self.computes_inline:
            early_landing.install()
        self._steps_landed = 0
        self._remote_kv = remote_kv.RemoteKvWaits() if self.connector is not None else None
        decode_shortcut.install(self.kv_cache_manager)
        liveness.answer_status_calls()
        _announce(type(self).__name__)

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        if self._is_async:
            super()._update_after_schedule(scheduler_output)
        else:
            Scheduler._update_after_schedule(self, scheduler_output)

        drafts = scheduler_output.scheduled_spec_decode_tokens
        for request_id in scheduler_output.num_scheduled_tokens:
            request = self.requests[request_id]
            if not self._samples:
                self.ledger.reserve(scheduler_output, request, 0)
                continue
            max_sampled = 0 if request.is_prefill_chunk else 1 + len(drafts.get(request_id, ()))
            held = request.num_output_placeholders if self._is_async else None
            self.ledger.reserve(scheduler_output, request, max_sampled, held)
            if self.computes_inline and max_sampled and not request.num_output_tokens:
                self.awaited_step = scheduler_output

        if not scheduler_output.num_scheduled_tokens and not scheduler_output.preempted_req_ids:
            self._fail_request_that_cannot_fit()
        if self._remote_kv:
            for request in self._remote_kv.overdue(self.requests.values()):
                reason = (
                    f"its KV has not come in {self._remote_kv.timeout:g} s (ATOM_STALL_TIMEOUT)"
                )
                self._fail(request, self.ledger.fail(request, reason))

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        rows = model_runner_output.sampled_token_ids or ()  # none at all from a pooling model
        sampled = dict(zip(model_runner_output.req_ids, rows, strict=False))
        nans = model_runner_output.num_nans_in_logits
        if scheduler_output.scheduled_spec_decode_tokens:
            nans = nans if nan_counts.is_installed() else None
            _leave_out_unfilled_drafts(scheduler_output, model_runner_output)

        def tokens_of(request: Request) -> Sequence[int]:
            if nans and nans.get(request.request_id):
                return [NAN_TOKEN]
            return sampled.get(request.request_id, ())

        hidden = set()
        for request, ruling in self.ledger.settle(scheduler_output, tokens_of):
            if ruling is DELIVER:
                continue
            if ruling.action is Action.BACKFILL:
                request.num_output_placeholders += ruling.missing
                continue
            if ruling.action is Action.FAIL:
                self._fail(request, ruling)
                hidden.add(request.request_id)
                continue
            if NAN_TOKEN in tokens_of(request):  # Nobody gets the token, but others would the KV.
                kv_blocks.evict_prefix(self.kv_cache_manager, request)
            if request.is_finished():
                # vLLM would look the id up, and may find a new request under it.
                hidden.add(request.request_id)
            else:
                sampled.get(request.request_id, []).clear()

        self._steps_landed += bool(scheduler_output.num_scheduled_tokens)
        if scheduler_output is self.awaited_step:
            self.awaited_step = None
        if hidden:
            scheduler_output = copy.copy(scheduler_output)
            scheduler_output.num_scheduled_tokens = dict(scheduler_output.num_scheduled_tokens)
            for request_id in hidden:
                del scheduler_output.num_scheduled_tokens[request_id]
        return super().update_from_output(scheduler_output, model_runner_output)

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        # vLLM publishes a chunk's blocks when it plans the chunk, and may yet take the request out
        # of that same step.
        kv_blocks.evict_from(self.kv_cache_manager, request, request.num_computed_tokens)
        super()._preempt_request(request, *args, **kwargs)
        self._zero_placeholders(request)

    def _handle_stopped_request(self, request: Request) -> bool:
        finished = super()._handle_stopped_request(request)
        if not finished:  # a streaming-input session has ended a turn
            self._zero_placeholders(request)
        return bool(finished)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self.ledger.forget(request)
        # A pending error must not reach a later request with the same id.
        self.grammar_compile_error_reqs.pop(request.request_id, None)
        return super()._free_request(request, *args, **kwargs)

    def _zero_placeholders(self, request: Request) -> None:
        self.ledger.preempt(request, deliver_in_flight=not request.drop_stale_output)
        request.num_output_placeholders = 0
        request.num_output_placeholder_steps = 0  # since vLLM 0.35

    def _fail(self, request: Request, ruling: Ruling) -> None:
        if ruling.bad_request:
            error = RequestError(code="validation_error", message=ruling.reason)
        else:
            logger.error("atom: request %s failed: %s", request.request_id, ruling.reason)
            message = f"atom: request failed: {ruling.reason}"
            error = RequestError(code="internal_error", message=message)
            # Its KV may be what is wrong with it.
            kv_blocks.evict_prefix(self.kv_cache_manager, request)
        # Despite the name, this is how any request is ended with a message when a step lands.
        self.grammar_compile_error_reqs[request.request_id] = error

    def _fail_request_that_cannot_fit(self) -> None:
        """A request that an empty engine did not admit would block the queue for ever."""
        if (
            not self.waiting
            or self.running
            or self.kv_cache_manager.usage > 0
            or self.pause_state != PauseState.UNPAUSED
            or self.connector is not None
        ):
            return
        request = self.waiting.peek_request()
        if (
            request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)
            and not request.num_in_flight_tokens
            and not request.has_encoder_inputs
            and request.request_id not in self.grammar_compile_error_reqs
        ):
            reason = f"its {request.num_tokens} tokens do not fit in the KV cache"
            self._fail(request, self.ledger.fail(request, reason))

    if hasattr(AsyncScheduler, "should_schedule"):

        def should_schedule(self) -> bool:
            return self.awaited_step is None and super().should_schedule()

    else:  # vLLM 0.34

        def has_requests(self) -> bool:
            return self.awaited_step is None and super().has_requests()

    def status(self) -> liveness.EngineStatus:
        # A request that waits for a grammar, a KV transfer or its client's next input is not work.
        # Nor is the queue behind it, which may need the blocks that it holds.
        blocked = (
            request.is_finished() or self._is_blocked_waiting_status(request.status)
            for request in self.requests.values()
        )
        has_work = bool(self.running or (self.requests and not any(blocked)))
        paused = self.pause_state != PauseState.UNPAUSED
        return liveness.EngineStatus(self._steps_landed, has_work, paused, self.ledger.counters)


def _leave_out_unfilled_drafts(step: SchedulerOutput, output: ModelRunnerOutput) -> None:
    """For the metrics of vLLM 0.34. Later ones read our runner's counts themselves."""
    if seams.BEFORE_0_35 and (counts := getattr(output, "num_drafted_tokens_per_req", None)):
        drafted = dict(zip(output.req_ids, counts, strict=True))
        room = step.scheduled_spec_decode_tokens
        step.num_invalid_spec_tokens = {each: len(room[each]) - drafted[each] for each in room}


@functools.cache
def _announce(scheduler: str) -> None:
    """Under the whole plugin, the worker logs the line."""
    if activation.mode() == "full":
        return
    report.announce(HOST, scheduler=scheduler)
    HOST.check(seams.SCHEDULING)
    if not hasattr(seams.WATCHDOG.resolve(), "__wrapped__"):
        logger.warning(
            "atom: a server gets no request checks, stall detection or counters unless"
            " ATOM_PLUGIN=scheduler is set and VLLM_PLUGINS, if set, names atom"
        )
