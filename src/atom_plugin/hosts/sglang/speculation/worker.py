"""Drafts, runs the target on the drafts, and samples every position with our sampler.

A chain's accepted tokens are already in the right KV slots, so nothing is ever moved.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.spec_info import SpecInput, SpecInputType
from torch import Tensor

from atom_plugin.hosts.seams import fields
from atom_plugin.hosts.sglang.model.sampler import for_rows
from atom_plugin.hosts.sglang.model.wrapper import rope_offsets
from atom_plugin.hosts.sglang.speculation import edits
from atom_plugin.speculation.drafter import NO_DRAFT, Chains, Step
from atom_plugin.speculation.histories import Histories
from atom_plugin.speculation.loading import request_numbers
from atom_plugin.speculation.speculator import Speculator
from atom_plugin.speculation.verification import padded_indices, tokens_kept

SEAMS = (
    *fields(
        "sglang.srt.managers.schedule_batch:ScheduleBatch",
        "forward_mode input_ids out_cache_loc spec_info",
        "a GPU's verify step is described there",
    ),
    *fields(
        "sglang.srt.managers.utils:GenerationBatchResult",
        "accept_lens new_seq_lens next_draft_input speculative_num_draft_tokens",
        "the accepted tokens are reported there",
    ),
)


class _Verified(NamedTuple):
    """The target's step. Its rows lie end to end."""

    drafts: Tensor  # [rows, width - 1], padded with NO_DRAFT
    starts: Tensor  # [rows + 1]
    token_ids: Tensor
    positions: Tensor
    logits: Tensor
    was_replayed: bool = False


class _Worker(BaseSpecWorker):
    keeps_own_state = True  # by request, so SGLang has nothing to relay but the lengths

    def __init__(self, *, target_worker: Any, **_: Any) -> None:
        super().__init__()
        self._target_worker, self._draft_worker = target_worker, None
        self.model_runner = runner = target_worker.model_runner
        self._speculator: Speculator = runner.model.speculator
        self._drafter, self._context = self._speculator.drafter, runner.model_config.context_len
        self.speculative_num_steps = self._speculator.max_drafts
        self.speculative_num_draft_tokens = self._width = self._speculator.max_drafts + 1
        requests = request_numbers(runner.model.decoder)
        self._last_sampled = torch.zeros(requests, dtype=torch.int64, device=runner.device)
        self._last_token = runner.model_config.vocab_size - 1
        self._histories = Histories(requests, self._context)

    def forward_batch_generation(
        self, batch: Any, on_publish: Callable[[Tensor], None] | None = None, **_: Any
    ) -> Any:
        result = self._decode(batch) if batch.forward_mode.is_decode() else self._prefill(batch)
        result.next_draft_input = _Relay()
        if on_publish:
            on_publish(result.new_seq_lens)
        return result

    def _prefill(self, batch: Any) -> Any:
        result = self.target_worker.forward_batch_generation(batch)
        result.new_seq_lens = batch.seq_lens
        sampled, lengths = result.next_token_ids.clamp(min=0), batch.seq_lens_cpu.tolist()
        self._last_sampled[batch.req_pool_indices] = sampled
        following = sampled.clone()
        for row, (req, length) in enumerate(zip(batch.reqs, lengths, strict=True)):
            known, request = req.origin_input_ids + req.output_ids, req.kv.req_pool_idx
            if req.multimodal_inputs:  # Its images' placeholders lie past the vocabulary.
                known = [min(token, self._last_token) for token in known]
            self._speculator.begin(request)
            if length < len(known):  # a middle chunk
                following[row].fill_(known[length])  # An assignment would wait for a GPU.
            elif self._drafter.reads_histories:
                self._histories.clear(request)
                self._histories.extend(request, [*known, int(sampled[row])])
        ends = torch.tensor(batch.extend_lens, device="cpu").cumsum(0)
        last = (ends - 1).to(sampled.device, non_blocking=True)
        token_ids = batch.input_ids.clamp(max=self._last_token)
        self._drafter.follow(Step(token_ids, batch.req_pool_indices, last, following))
        return result

    def _decode(self, batch: Any) -> Any:
        requests, numbers = batch.req_pool_indices, [req.kv.req_pool_idx for req in batch.reqs]
        if self._drafter.state:
            self.model_runner.attn_backend.show_tables(requests, self._longest(batch))
        histories = [self._histories[n] for n in numbers] if self._drafter.reads_histories else ()
        rows = torch.arange(len(numbers), device=requests.device)
        step = self._run(
            batch, Chains(requests, rows, batch.seq_lens + 1, self._context, histories)
        )
        output, sampled, kept = self._sample(batch, step)

        last = sampled.gather(1, kept[:, None] - 1)[:, 0].clamp(min=0)
        self._last_sampled[requests] = last
        self._drafter.follow(Step(step.token_ids, requests, step.starts[:-1] + kept - 1, last))
        if self._drafter.reads_histories or sampled.is_cpu:
            for number, tokens, count in zip(numbers, sampled.tolist(), kept.tolist(), strict=True):
                self._speculator.learn(number, tokens[:count])
                self._histories.extend(number, tokens[:count])
        return GenerationBatchResult(
            logits_output=output,
            next_token_ids=torch.nn.functional.pad(
                sampled, (0, self._width - sampled.shape[1])
            ).flatten(),
            can_run_cuda_graph=step.was_replayed,
            accept_lens=kept.int(),
            new_seq_lens=batch.seq_lens + kept,
            speculative_num_draft_tokens=self._width,
        )

    def _longest(self, batch: Any) -> int:
        """No request is longer, with this step's drafts and those of a step in flight."""
        landed = max(len(req.origin_input_ids) + len(req.output_ids) for req in batch.reqs)
        return landed + 2 * self._width

    @abstractmethod
    def _run(self, batch: Any, chains: Chains) -> _Verified:
        """Drafts, and runs the target."""

    def _sample(self, batch: Any, step: _Verified) -> tuple[Any, Tensor, Tensor]:
        """Returns the logprobs, [rows, width] samples, and how many of each row's stand."""
        runner, width = self.model_runner, step.drafts.shape[1] + 1
        indices = padded_indices(step.starts, width)
        inputs, logits, positions = step.token_ids[indices], step.logits, step.positions
        owners = torch.repeat_interleave(step.starts.diff(), output_size=len(logits))
        if edits.are_needed(batch) or batch.return_logprob:  # SGLang takes rows of one width.
            if len(logits) < indices.numel():
                logits, positions, owners = (
                    each[indices.flatten()] for each in (logits, positions, owners)
                )
                indices = torch.arange(len(logits)).view_as(indices)
            if edits.are_needed(batch):
                edits.apply(logits, inputs, batch, runner)
        output = LogitsProcessorOutput(next_token_logits=logits)
        wanted = [
            [each for each in by_request or () for _ in range(width)]
            for by_request in (batch.top_logprobs_nums, batch.token_ids_logprobs)
        ]
        asked = for_rows(batch.sampling_info, owners)
        sampled = runner.sampler(output, asked, batch.return_logprob, *wanted, positions)[indices]
        if batch.return_logprob:
            output.next_token_logprobs = output.next_token_logprobs.view(-1, width)
        kept = tokens_kept(step.drafts, sampled)
        edits.count(inputs, sampled, kept, batch)
        return output, sampled, kept


class CpuWorker(_Worker):
    """Each request gets as many drafts as pay, and the target runs only those."""

    def _run(self, batch: Any, chains: Chains) -> _Verified:
        ends = [
            len(req.origin_input_ids) + req.sampling_params.max_new_tokens for req in batch.reqs
        ]
        cached = batch.seq_lens.numpy()
        room = np.minimum(ends, self._context) - cached - 2
        chosen = self._speculator.draft(chains, room)
        widths = np.array([1 + len(drafts) for drafts in chosen])
        inputs = np.full((len(widths), widths.max()), NO_DRAFT)
        inputs[:, 0] = self._last_sampled[chains.requests]
        for row, drafts in zip(inputs, chosen, strict=True):
            row[1 : 1 + len(drafts)] = drafts
        owners, depths = (inputs != NO_DRAFT).nonzero()
        token_ids, positions, starts = map(
            torch.from_numpy,
            (inputs[owners, depths], cached[owners] + depths, np.append(0, widths.cumsum())),
        )
        self.model_runner.attn_backend.plan_chains(chains.requests, starts, positions)
        decoder = self.model_runner.model.decoder
        if decoder.build.rope_positions is not None:
            decoder.set_rope_positions(positions + torch.tensor(rope_offsets(batch.reqs))[owners])
        logits = decoder.logits(decoder.forward(token_ids))
        return _Verified(torch.from_numpy(inputs[:, 1:]), starts, token_ids, positions, logits)


class GraphWorker(_Worker):
    """Every request gets the most drafts, so that SGLang can replay the step from a graph."""

    def _run(self, batch: Any, chains: Chains) -> _Verified:
        requests, device = chains.requests, chains.requests.device
        drafts = self._speculator.draft_all(chains, self._width - 1)
        places = batch.seq_lens[:, None] + torch.arange(self._width, device=device)
        # Past the context's end, a draft has a slot but no rotary angles. It is never kept.
        drafts.masked_fill_(places[:, 1:] >= self._context, NO_DRAFT)
        positions = places.clamp(max=self._context - 1).flatten()
        inputs = torch.cat([self._last_sampled[requests, None], drafts.clamp(min=0)], dim=1)
        verifying = copy.copy(batch)
        verifying.forward_mode, verifying.input_ids = ForwardMode.TARGET_VERIFY, inputs.flatten()
        slots = batch.req_to_token_pool.req_to_token[requests[:, None], places]
        verifying.out_cache_loc = slots.flatten().long()
        verifying.spec_info = _Drafts(positions, self._width, self._longest(batch))
        result = self.target_worker.forward_batch_generation(verifying, is_verify=True)
        starts = torch.arange(len(requests) + 1, device=device) * self._width
        logits = result.logits_output.next_token_logits
        padding = self.model_runner.attn_backend.planned_tokens - len(positions)
        token_ids = torch.nn.functional.pad(verifying.input_ids, (0, padding))
        return _Verified(drafts, starts, token_ids, positions, logits, result.can_run_cuda_graph)


class _Drafts(SpecInput):
    def __init__(self, positions: Tensor, width: int, longest: int) -> None:
        super().__init__(SpecInputType.NGRAM_VERIFY)
        self.positions, self.draft_token_num, self.longest = positions, width, longest
        self.num_tokens_per_req = self.num_tokens_for_logprob_per_req = width


class _Relay(SpecInput):
    """With overlap, SGLang finds a batch's new lengths through `future_indices`."""

    def __init__(self) -> None:
        super().__init__(SpecInputType.NGRAM_VERIFY)
        self.future_indices: Tensor | None = None

    def filter_batch(self, new_indices: Tensor, *_: Any, **__: Any) -> None:
        if self.future_indices is not None:
            self.future_indices = self.future_indices[new_indices]

    def merge_batch(self, other: Any) -> None:
        if self.future_indices is not None:
            self.future_indices = torch.cat([self.future_indices, other.future_indices])
