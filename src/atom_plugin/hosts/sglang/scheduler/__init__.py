"""SGLang's scheduler, acting on the ledger's rulings. It runs on any platform, under any model."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.runtime_context import get_disagg, get_parallel, get_schedule, get_serving, get_spec

from atom_plugin.hosts import stopping
from atom_plugin.hosts.features import Feature, refuse
from atom_plugin.hosts.parallelism import refuse_together
from atom_plugin.hosts.sglang.scheduler import inline, liveness, logits, repairs, rulings, stages
from atom_plugin.hosts.sglang.seams import BEFORE_1_0
from atom_plugin.scheduling.ledger import DELIVER, DROP_MIDDLE_CHUNK, Action, Ledger

_HAS_EARLY_LANDING = hasattr(Scheduler, "should_process_last_batch_early")  # since 1.0


def _refuse_unsupported() -> None:
    """These run loops in which a step does not land as it was launched, or cannot be watched."""
    disagg = get_disagg()
    pipeline = "--pp-size" if get_parallel().pp_size > 1 else ""
    transfer = "--disaggregation-mode" if disagg.disaggregation_mode != "null" else ""
    speculation = "--speculative-algorithm" if get_spec().speculative_algorithm else ""
    refuse_together(speculation, [pipeline, transfer])
    refuse_together(pipeline, [transfer])
    refuse(
        {
            Feature.MULTIPLEXING: getattr(disagg, "enable_pdmux", False) and "--enable-pdmux",
            Feature.FRONT_END: (get_serving().tokenizer_worker_num > 1 and "--tokenizer-worker-num")
            or (envs.SGLANG_RUST_SERVER.get() and "SGLANG_RUST_SERVER"),
        }
    )


class AtomScheduler(Scheduler):
    @stopping.exit_on_refusal()
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _refuse_unsupported()
        self.ledger: Ledger[Req] = Ledger()
        self._dropped: set[Req] = set()  # of the step that is landing
        super().__init__(*args, **kwargs)
        refuse({Feature.DIFFUSION: self.dllm_config is not None})
        self._pulse = liveness.Pulse(self, self.ledger.counters)
        self.has_our_drafts = getattr(self.draft_worker, "keeps_own_state", False)
        if self.has_our_drafts:
            self.future_map._resolve_spec_extras = lambda batch: None
        uses_sampler = self.spec_algorithm.is_none() or self.has_our_drafts
        self._overlaps = not get_schedule().disable_overlap_schedule
        # Where the model runs inline, the next step would hold a first or last token back.
        self._lands_early = (
            self.device == "cpu" and self._overlaps and uses_sampler and not self.require_mlp_sync
        )
        if self.is_generation and uses_sampler:
            runner = self.tp_worker.model_runner
            logits.let_grammars_stop(runner)
            if not getattr(runner.sampler, "marks_broken_rows", False):  # as only ours does
                logits.mark_broken_rows(runner)
        if self.device == "cpu" and self._overlaps:
            inline.drop_stream_work(self)
        self._must_land_first = False
        self._middle_chunks: list[tuple[object, Req]] = []  # in flight, with their steps
        self._has_stages = get_parallel().pp_size > 1
        self._only_prefills = get_disagg().disaggregation_mode == "prefill"

    def run_batch(self, batch: ScheduleBatch, *args: Any, **kwargs: Any) -> Any:
        if not self.is_generation or batch.forward_mode.is_prebuilt():
            return super().run_batch(batch, *args, **kwargs)
        with repairs.exact_penalties(self, batch):
            result = super().run_batch(batch, *args, **kwargs)
        if not batch.reqs:  # It only keeps pace with other replicas.
            self._must_land_first = False
        elif batch.forward_mode.is_extend():
            self._reserve_prefill(batch, self._step_of(batch, result))
        elif batch.spec_algorithm.is_none():
            self.ledger.reserve_decode(self._step_of(batch, result), batch.reqs)
            # Under a queue, room that is freed early would admit requests in more, smaller steps.
            self._must_land_first = (
                self._lands_early
                and not self.waiting_queue
                and inline.may_end_a_request(batch, result, self.ledger.steps_in_flight)
            )
        else:
            self._must_land_first = False
            reserve, max_sampled = self.ledger.reserve, _tokens_per_row(batch, result)
            for req in batch.reqs:
                reserve(result, req, max_sampled)
        if self.has_our_drafts and self._overlaps:
            # A grammar must have taken these tokens before it can judge the next drafts.
            self._must_land_first |= any(req.grammar for req in batch.reqs)
        return result

    def _step_of(self, batch: ScheduleBatch, result: Any) -> object:
        """The ledger's key. Overlap lands a copy of the batch, and a pipeline another result."""
        return batch if self._has_stages else result

    def _middle_chunks_of(self, req: Req) -> int:
        return sum(each is req for _, each in self._middle_chunks)

    def _reserve_prefill(self, batch: ScheduleBatch, step: object) -> None:
        chunked = self.chunked_req
        for req in batch.reqs:
            no_slot = rulings.has_no_slot(batch, req, self._middle_chunks_of(req))
            held = self.ledger.placeholders(req) if no_slot else None
            self.ledger.reserve(step, req, int(req is not chunked), held)
            if no_slot and req is not chunked and not BEFORE_1_0:
                rulings.back_fill(batch, req)  # 1.0 plans its next step by the same mark.
        if chunked in batch.reqs:
            self._middle_chunks.append((step, chunked))
        self._must_land_first = self._lands_early and any(
            req is not chunked and not req.output_ids for req in batch.reqs
        )

    def process_batch_result(self, batch: ScheduleBatch, result: Any) -> None:
        if result is _LANDED_EARLY:
            return
        if not (self.is_generation and batch.reqs) or self._delivers_all(batch, result):
            super().process_batch_result(batch, result)
        else:
            self._settle(batch, result)
            with self._hiding_dropped_rows():
                repairs.drop_logprobs_of_retracted(self, batch, result)
                super().process_batch_result(batch, result)
        for req in batch.reqs:
            if req.finished_reason is not None or (self._only_prefills and self._has_landed(req)):
                self.ledger.forget(req)
        self._pulse.publish_counters()
        self._pulse.step_landed()

    def _has_landed(self, req: Req) -> bool:
        return not self.ledger.placeholders(req) and not self._middle_chunks_of(req)

    def _delivers_all(self, batch: ScheduleBatch, result: Any) -> bool:
        for req in batch.reqs:
            if req.to_finish is not None or req.finished_reason is not None:
                self.ledger.forget(req)
        if result.copy_done is not None:
            result.copy_done.synchronize()
        return self.ledger.delivers_all(
            self._step_of(batch, result), result.next_token_ids.tolist()
        )

    def _settle(self, batch: ScheduleBatch, result: Any) -> None:
        step = self._step_of(batch, result)
        for req, ruling in self.ledger.settle(step, _sampled_tokens(batch, result)):
            if ruling is DELIVER:
                continue
            if ruling is DROP_MIDDLE_CHUNK:
                rulings.drop_middle_chunk(batch, req)
            elif ruling.action is Action.BACKFILL:
                rulings.back_fill(batch, req)
            elif ruling.action is Action.FAIL:
                rulings.fail(req, ruling)
                rulings.end_without_token(req)
                # SGLang would hand the marker to the request's grammar.
                result.next_token_ids = result.next_token_ids.clamp(min=0)
            elif req.finished() or (BEFORE_1_0 and req.is_retracted):
                pass  # That is how SGLang tells a row to skip.
            elif req.to_finish is not None and not req.is_retracted:
                rulings.end_without_token(req)
            else:
                self._dropped.add(req)
        self._middle_chunks = [each for each in self._middle_chunks if each[0] is not step]

    @contextlib.contextmanager
    def _hiding_dropped_rows(self) -> Iterator[None]:
        """Inside it, SGLang takes each dropped row for a retracted one, and skips it."""
        flagged = self._dropped if BEFORE_1_0 else ()  # 1.0 asks `still_in_batch`.
        for req in flagged:
            req.is_retracted = True
        try:
            yield
        finally:
            for req in flagged:
                req.is_retracted = False
            self._dropped.clear()

    def still_in_batch(self, req: Req) -> bool:
        return req not in self._dropped and super().still_in_batch(req)

    def _add_request_to_queue(self, req: Req, *args: Any, **kwargs: Any) -> None:
        if req.is_retracted:
            self.ledger.preempt(req, deliver_in_flight=False)
        super()._add_request_to_queue(req, *args, **kwargs)

    def send_abort_output(self, abort_req: Any, req: Req) -> None:
        self.ledger.forget(req)
        super().send_abort_output(abort_req, req)

    def _relay_forward_payload(
        self, batch: ScheduleBatch, future_indices: torch.Tensor, batch_result: Any
    ) -> None:
        if self.has_our_drafts:
            return
        # The next step is fed before this one is ruled on, so a row that will fail gets token 0.
        sampled = batch_result.next_token_ids
        if batch_result.has_sampled_token_ids and batch.spec_algorithm.is_none():
            batch_result.next_token_ids = sampled.clamp(min=0)
        super()._relay_forward_payload(batch, future_indices, batch_result)
        batch_result.next_token_ids = sampled

    def update_running_batch(self, batch: ScheduleBatch) -> Any:
        stock_update = super().update_running_batch
        return (
            stages.update_batch(self, stock_update, batch)
            if self._has_stages
            else stock_update(batch)
        )

    def get_new_prebuilt_batch(self, *args: Any, **kwargs: Any) -> ScheduleBatch | None:
        """Of requests whose KV has come from a prefill server, or back after a retraction."""
        if batch := super().get_new_prebuilt_batch(*args, **kwargs):
            repairs.resume_penalties(self, batch)
        return batch

    def get_new_batch_prefill(self, running_batch: ScheduleBatch, *args: Any, **kwargs: Any) -> Any:
        mixes = self.is_mixed_chunk  # type: ignore[has-type]
        self.is_mixed_chunk = mixes and self._has_room_to_mix(len(running_batch.reqs))
        try:
            return super().get_new_batch_prefill(running_batch, *args, **kwargs)
        finally:
            self.is_mixed_chunk = mixes

    def _has_room_to_mix(self, decoding: int) -> bool:
        """Decode rows may use up the KV that a chunked prompt still needs, and SGLang then dies."""
        req, cache = self.chunked_req, self.tree_cache
        if req is None or self.is_hybrid_swa:  # There it parks the prompt.
            return True
        owed = len(req.origin_input_ids) + len(req.output_ids) - req.extend_end
        evictable = (
            cache.full_evictable_size() if cache.supports_mamba() else cache.evictable_size()
        )
        spare = self.token_to_kv_pool_allocator.available_size() + evictable
        return owed + self.page_size * (decoding + 1) <= spare

    def on_idle(self) -> None:
        # Requests that wait while nothing runs are work without progress.
        if not self.waiting_queue:
            self._pulse.idle()
        super().on_idle()

    if _HAS_EARLY_LANDING:

        def should_process_last_batch_early(self, last_batch: ScheduleBatch | None) -> bool:
            hurry = last_batch is not None and self._must_land_first
            return hurry or super().should_process_last_batch_early(last_batch)

    else:
        # `is_disable_overlap_for_batch` comes too late: it lets a step free KV that the next one
        # is already planned to read.

        def get_next_batch_to_run(self, *args: Any, **kwargs: Any) -> Any:
            if self._must_land_first and self.result_queue:
                self.process_batch_result(*self.result_queue.popleft())
                self.result_queue.append((ScheduleBatch(reqs=[]), _LANDED_EARLY))
            return super().get_next_batch_to_run(*args, **kwargs)


_LANDED_EARLY = object()
"""Takes the place of a result that is already processed, since the loop will pop one."""


def _tokens_per_row(batch: ScheduleBatch, result: Any) -> int:
    if not batch.forward_mode.is_decode() or batch.spec_algorithm.is_none():
        return 1
    return int(result.speculative_output_stride or result.speculative_num_draft_tokens)


def _sampled_tokens(batch: ScheduleBatch, result: Any) -> Callable[[Req], Sequence[int]]:
    tokens = result.next_token_ids.tolist()
    rows: Any = zip(tokens)
    if batch.forward_mode.is_decode() and not batch.spec_algorithm.is_none():
        width = _tokens_per_row(batch, result)
        accepted = enumerate(result.accept_lens.tolist())
        rows = (tokens[row * width : row * width + count] for row, count in accepted)
    return dict(zip(batch.reqs, rows, strict=True)).__getitem__
