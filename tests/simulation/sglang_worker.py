"""The fake model in SGLang's worker. It works from nothing but what the scheduler sends."""

import random
from collections import ChainMap

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.model_runner import ModelRunnerOutput
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.ngram_info import NgramVerifyInput

from tests.simulation.core import RECURRENT, VOCAB, FakeModel


class DraftWorker(BaseSpecWorker):
    """In place of SGLang's n-gram worker, which needs a GPU. `FakeWorker` gives it its step."""

    def __init__(self, target_worker, **_):
        super().__init__()
        self._target_worker, self._draft_worker = target_worker, None
        self.model_runner = target_worker.model_runner


class PooledStates:
    """Each slot of SGLang's own pool holds a number for its state, so SGLang copies them itself."""

    def __init__(self, pool):
        self._numbers, self._states = pool.mamba_pool.mamba_cache.temporal[0].flatten(1)[:, 0], [{}]

    def get(self, slot, _default):
        return self._states[int(self._numbers[slot])]

    def __setitem__(self, slot, state):
        self._numbers[slot] = len(self._states)
        self._states.append(state)


class FakeWorker:
    """Replaces the forward pass, and with drafts the step that drafts and verifies."""

    def __init__(self, scheduler, scenario):
        self.target, self.runner = scheduler.tp_worker, scheduler.tp_worker.model_runner
        self.model = FakeModel(scenario.windows, scenario.drafts)
        self.is_hybrid = RECURRENT in scenario.windows
        if self.is_hybrid:
            self.model.groups[-1] = RECURRENT, PooledStates(self.runner.req_to_token_pool)
        self.width = scenario.drafts + 1
        self.rng = random.Random(f"drafts {scenario.seed}")
        self.steps = []  # for each, the tokens that every request was fed
        self.runner.forward = self.forward
        if scenario.drafts:
            scheduler.draft_worker.forward_batch_generation = self.speculate

    def logits(self, tokens):
        return torch.nn.functional.one_hot(torch.tensor(tokens), VOCAB).float()

    def slots(self, table, requests=None):
        """For each row of `table`, its slots in every KV group. States go by `requests`."""
        groups = [table.tolist()]
        if self.is_hybrid and requests is not None:
            states = self.runner.req_to_token_pool.get_mamba_indices(requests)
            groups.append(states[:, None].expand_as(table).tolist())
        elif len(self.model.groups) > 1 and not self.is_hybrid:
            allocator = self.runner.token_to_kv_pool_allocator
            groups.append(allocator.translate_loc_from_full_to_swa(table.long()).tolist())
        return zip(*groups, strict=True)

    def forward(self, batch, **_):
        self.runner._maybe_execute_deferred_mamba_cow_and_clear(batch)
        lengths, tokens = batch.seq_lens.tolist(), batch.input_ids.tolist()
        counts = batch.extend_seq_lens_cpu if batch.forward_mode.is_extend() else [1] * len(lengths)
        table = self.runner.req_to_token_pool.req_to_token[batch.req_pool_indices, : max(lengths)]
        (written,) = self.slots(batch.out_cache_loc[None])
        fed, sampled, offset = {}, [], 0
        for rid, slots, end, count in zip(
            batch.rids, self.slots(table, batch.req_pool_indices), lengths, counts, strict=False
        ):
            own = slice(offset, offset := offset + count)
            for group, new in zip(slots, written, strict=False):
                group[end - count : end] = new[own]
            fed[rid] = tokens[own]
            sampled.append(self.model.forward(slots, end - count, tokens[own])[-1])
        self.steps.append(fed)
        return ModelRunnerOutput(LogitsProcessorOutput(self.logits(sampled)), False)

    def state_at(self, slots, position):
        return self.model.groups[-1][1].get(slots[-1][position], {}) if self.is_hybrid else {}

    def speculate(self, batch, on_publish=None, **_):
        if batch.forward_mode.is_decode():
            runs = self.verify(batch)
            result = GenerationBatchResult(LogitsProcessorOutput(None))
        else:
            result = self.target.forward_batch_generation(batch)
            runs = [[token] for token in result.next_token_ids.tolist()]
        padded = torch.tensor([(run + [-1] * self.width)[: self.width] for run in runs])
        result.accept_lens = torch.tensor([len(run) for run in runs], dtype=torch.int32)
        result.new_seq_lens = batch.seq_lens.clone()
        if batch.forward_mode.is_decode():
            result.next_token_ids = padded.flatten()
            result.new_seq_lens += result.accept_lens
        result.speculative_num_draft_tokens = self.width
        result.next_draft_input = NgramVerifyInput(
            draft_token_num=self.width,
            new_seq_lens=result.new_seq_lens,
            accept_tokens=padded.flatten().int(),
            accept_lens=result.accept_lens,
        )
        if on_publish:
            on_publish(result.new_seq_lens)
        return result

    def verify(self, batch):
        """Each request's accepted tokens. A wrong draft leaves wrong KV, as a real one does."""
        before = batch.spec_info.accept_tokens.reshape(-1, self.width).tolist()
        table = self.runner.req_to_token_pool.req_to_token[batch.req_pool_indices]
        rows = zip(
            before, batch.spec_info.accept_lens.tolist(), batch.seq_lens.tolist(), strict=False
        )
        fed, runs = {}, []
        for req, slots, (last_run, count, start) in zip(
            batch.reqs, self.slots(table, batch.req_pool_indices), rows, strict=False
        ):
            fed[req.rid] = [last_run[count - 1]]
            run = self.model.forward(slots, start, fed[req.rid])
            states = [self.state_at(slots, start)]
            while len(run) < self.width and self.rng.random() < 0.7:
                run += self.model.forward(slots, start + len(run), run[-1:])
                states.append(self.state_at(slots, start))
            if len(run) < self.width:
                self.model.forward(slots, start + len(run), [(run[-1] + 1) % VOCAB])
            if self.is_hybrid:  # They were run one by one, but a verify step keeps them all.
                states.append(self.state_at(slots, start))
                self.model.groups[-1][1][slots[-1][start]] = dict(ChainMap(*states))
            runs.append(run)
        self.steps.append(fed)
        return runs


def assign_draft_slots(rows, table, starts, ends, slots, *_):
    """In torch, what SGLang has only as a Triton or C++ kernel."""
    offset = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        table[row, start:end] = slots[offset : (offset := offset + end - start)]
