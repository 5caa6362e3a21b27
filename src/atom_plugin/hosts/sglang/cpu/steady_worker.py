"""A short path through SGLang's worker, for a step that only decodes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult

from atom_plugin.hosts import steady_decode
from atom_plugin.hosts.seams import Seam, fields
from atom_plugin.hosts.sglang import HOST, seams
from atom_plugin.hosts.sglang.model import sampler
from atom_plugin.hosts.sglang.model.wrapper import rope_offsets
from atom_plugin.hosts.steady_decode import MOST_ROWS, DecodeStep, Group, SteadyDecode

SEAMS = (
    Seam(
        "sglang.srt.managers.tp_worker:TpModelWorker.forward_batch_generation",
        "a steady step is run there",
        ("batch",),
    ),
    *fields(
        "sglang.srt.managers.schedule_batch:ScheduleBatch", "seq_lens_sum", "a steady step sets it"
    ),
    *fields(
        "sglang.srt.model_executor.model_runner:ModelRunner",
        "forward_pass_id",
        "a steady step advances it",
    ),
)

# What a steady step's sampling may hold. Every other field, such as a penalty, must be unset.
_ALLOWED = """
    temperatures top_ps top_ks min_ps sampling_seed sampling_seeds vocab_size device facts
    is_all_greedy is_any_greedy need_top_p_sampling need_top_k_sampling need_min_p_sampling
    max_top_k npu_top_k_top_p_eligible return_sampling_masks return_sampling_support_logprobs
    sampling_mask_top_ks
""".split()  # noqa: SIM905
# These watch every forward pass. Not every version has them all.
_OBSERVERS = ("sampling_observer", "forward_observer", "msprobe_debugger", "device_timer")


def install() -> None:
    HOST.check(SEAMS)
    seams.READY.wrap(_attach)


def _attach(tell_ready: Callable[[Any], Any], scheduler: Any) -> Any:
    worker = scheduler.tp_worker
    if steady_decode.can_serve(HOST, worker.model_runner.model):
        worker.forward_batch_generation = SteadyWorker(worker).forward_batch_generation
    return tell_ready(scheduler)


class SteadyWorker:
    def __init__(self, worker: Any) -> None:
        self._runner, self._stock_forward = worker.model_runner, worker.forward_batch_generation
        self._steady: SteadyDecode | None = None
        self._run: _Run | None = None

    def forward_batch_generation(self, batch: ScheduleBatch, *args: Any, **options: Any) -> Any:
        if args or any(options.values()) or not batch.forward_mode.is_decode():
            self._run = None
        elif self._run is None or self._run.reqs != batch.reqs:
            self._run = self._start_run(batch)
        if self._run is None:
            return self._stock_forward(batch, *args, **options)
        self._runner.forward_pass_id += 1
        return GenerationBatchResult(
            logits_output=LogitsProcessorOutput(next_token_logits=None),
            next_token_ids=self._run.advance(batch),
        )

    def _start_run(self, batch: ScheduleBatch) -> "_Run | None":
        runner, attention = self._runner, self._runner.attn_backend
        if not _only_samples(batch) or any(getattr(runner, name, None) for name in _OBSERVERS):
            return None
        if self._steady is None:
            width = attention.slots_by_request[0, :: attention.page_size].numel()
            groups = [Group([plan], width) for plan in attention.plans.values()]
            if attention.recurrent_plan:
                groups.append(Group([attention.recurrent_plan], 1))
            self._steady = SteadyDecode(runner.model.decoder, groups, top_p_of_whole=True)
        if adapters := runner.lora_manager:
            adapters.point([req.lora_id for req in batch.reqs], [1] * len(batch.reqs))
        return _Run(attention, self._steady.enter(len(batch.reqs)), batch)


def _only_samples(batch: ScheduleBatch) -> bool:
    """The answer depends only on the batch's requests."""
    if (
        len(batch.reqs) > MOST_ROWS
        or batch.return_logprob
        or batch.return_hidden_states
        or batch.has_grammar
        or batch.is_prefill_only
        or any(req.beam_group is not None for req in batch.reqs)
    ):
        return False
    asked = batch.sampling_info
    names = (each.name for each in dataclasses.fields(asked))
    others = (getattr(asked, name) for name in names if name not in _ALLOWED)
    unset = not any(isinstance(value, torch.Tensor) or value for value in others)
    return unset and (seams.BEFORE_1_0 or not asked.facts.edits_logits)


class _Run:
    """Consecutive steps of the same requests."""

    def __init__(self, attention: Any, step: DecodeStep, batch: ScheduleBatch) -> None:
        self.reqs, self._step = list(batch.reqs), step
        asked = batch.sampling_info
        step.temperature[:] = sampler.temperatures(asked).numpy()
        step.top_k[:] = asked.top_ks.numpy()
        step.top_p[:] = asked.top_ps.numpy()
        step.min_p[:] = asked.min_ps.numpy()
        self._requests = batch.req_pool_indices.numpy().copy()
        self._slots_by_request, self._page = attention.slots_by_request.numpy(), attention.page_size
        self._pool = attention.token_to_kv_pool
        self._groups = list(zip(attention.plans, step.tables, step.slots, strict=False))
        if attention.recurrent_plan:  # A request keeps its slot while it runs.
            slots = attention.req_to_token_pool.get_mamba_indices(batch.req_pool_indices)
            step.tables[-1][:, 0] = slots.numpy()
        step.rope_offsets[:] = rope_offsets(batch.reqs)

    def advance(self, batch: ScheduleBatch) -> torch.Tensor:
        """Runs a step, and gives what each request has sampled."""
        step, page, lengths = self._step, self._page, batch.seq_lens.tolist()
        batch.seq_lens_sum = sum(lengths)
        step.token_ids[:] = batch.input_ids.tolist()
        step.seq_lens[:] = lengths
        step.positions[:] = [length - 1 for length in lengths]
        step.seeds[:] = sampler.seeds(batch.sampling_info).tolist()
        # Copied anew, since the prefix cache may swap a running request's slots for its own.
        page_starts = self._slots_by_request[self._requests, : max(lengths) : page]
        for slides, table, slots in self._groups:
            starts, written = page_starts, batch.out_cache_loc
            if slides:
                translate = self._pool.translate_loc_from_full_to_swa
                starts, written = translate(torch.from_numpy(starts)).numpy(), translate(written)
            table[:, : starts.shape[1]] = starts if page == 1 else starts // page
            slots[:] = written.tolist()
        step.forward()
        step.sample()
        return torch.from_numpy(step.sampled.copy())
