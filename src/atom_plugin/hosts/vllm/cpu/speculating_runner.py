"""vLLM's CPU runner, taught to draft and to verify.

The drafts stay here, and the scheduler only makes room for them. Under async scheduling it makes
room for the most that there can be. What is not filled is not run, and counts as rejected.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from atom_plugin.speculation.drafter import NO_DRAFT, Chains, Step
from atom_plugin.speculation.speculator import Speculator
from atom_plugin.speculation.verification import padded_indices, tokens_kept


class SpeculatingRunner(StandaloneCPUModelRunner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._drafts: dict[str, list[int]] = {}  # for each request's next step
        self._verified: dict[str, list[int]] = {}  # in the step that is running
        self._most_next = 0  # drafts that the scheduler will take for a request

    @property
    def _speculator(self) -> Speculator:
        return self.model.speculator

    def take_draft_token_ids(self) -> DraftTokenIds:
        return DraftTokenIds(list(self._drafts), list(map(list, self._drafts.values())))

    def _remove_request(self, req_id: str) -> bool:
        self._drafts.pop(req_id, None)
        return super()._remove_request(req_id)

    def add_requests(self, scheduler_output: Any) -> None:
        super().add_requests(scheduler_output)
        for request in scheduler_output.scheduled_new_reqs:
            self._speculator.begin(self.req_states.req_id_to_index[request.req_id])

    def update_requests(self, scheduler_output: Any) -> None:
        """The scheduler's count takes the drafts in flight for accepted."""
        computed = self.req_states.num_computed_tokens_np.copy()
        super().update_requests(scheduler_output)
        self.req_states.num_computed_tokens_np[:] = computed

    def gather_batch_req_state(self, scheduler_output: Any, dummy_run: bool) -> Any:
        self._most_next, self._verified = scheduler_output.num_spec_tokens_to_schedule, {}
        if scheduler_output.scheduled_spec_decode_tokens:
            filled = scheduler_output = copy.copy(scheduler_output)
            counts = filled.num_scheduled_tokens = dict(filled.num_scheduled_tokens)
            for req_id, room in filled.scheduled_spec_decode_tokens.items():
                if drafts := self._drafts.get(req_id, [])[: len(room)]:
                    self._verified[req_id] = drafts
                counts[req_id] -= len(room) - len(drafts)
            filled.total_num_scheduled_tokens = sum(counts.values())
        return super().gather_batch_req_state(scheduler_output, dummy_run)

    def prepare_inputs(self, scheduler_output: Any, batch_req_state: Any) -> Any:
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        if not self._verified:
            return batch
        token_ids, ends = batch.input_ids.numpy(), batch.query_start_loc_np[1:]
        widths = np.ones(batch.num_reqs, dtype=np.int32)
        for row, req_id in enumerate(batch.req_ids):
            if drafts := self._verified.get(req_id):
                widths[row] += len(drafts)
                # vLLM has put the last sampled token at the row's end.
                token_ids[ends[row] - widths[row] : ends[row]] = [token_ids[ends[row] - 1], *drafts]
        np.cumsum(widths, out=batch.cu_num_logits_np[1:])
        depths = np.arange(widths.sum()) - batch.cu_num_logits_np[:-1].repeat(widths)
        batch.logits_indices = torch.from_numpy((ends - widths).repeat(widths) + depths)
        batch.expanded_idx_mapping = torch.from_numpy(batch.idx_mapping_np.repeat(widths))
        batch.expanded_local_pos = torch.from_numpy(depths)
        return batch

    def sample(self, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        if grammar_output is not None:
            masks, requests = (
                grammar_output.grammar_bitmask,
                grammar_output.structured_output_request_ids,
            )
            self.structured_outputs_worker.mask_stride = len(masks) // len(requests)
        output, _, _ = super().sample(hidden_states, input_batch, grammar_output)
        if self._verified:
            starts = input_batch.cu_num_logits
            widths = starts.diff()
            indices = padded_indices(starts, int(widths.max()))
            drafts = input_batch.input_ids[input_batch.logits_indices[indices[:, 1:]]]
            drafts.masked_fill_(indices[:, 1:] == indices[:, :-1], NO_DRAFT)
            output.sampled_token_ids = output.sampled_token_ids[indices, 0]
            kept = tokens_kept(drafts, output.sampled_token_ids)
            output.num_sampled *= kept  # A middle chunk has none.
            output.num_rejected = widths - kept
            if output.num_nans is not None:
                output.num_nans = output.num_nans[starts[:-1]]
        return output, output.num_sampled, output.num_rejected

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> Any:
        if self.execute_model_state is None:
            return None
        batch = self.execute_model_state.input_batch
        output = super().sample_tokens(grammar_output)
        verified = [len(self._verified.get(req_id, ())) for req_id in batch.req_ids]
        output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req = verified
        for request, sampled in zip(batch.idx_mapping_np, output.sampled_token_ids, strict=True):
            self._speculator.learn(request, sampled)
        self._speculator.drafter.follow(self._step(batch))
        self._draft(batch, output.sampled_token_ids)
        return output

    def _step(self, batch: Any) -> Step:
        states, requests = self.req_states, batch.idx_mapping
        computed = states.num_computed_tokens[requests]
        rejected = batch.seq_lens - computed
        following = states.all_token_ids[requests, computed.clamp(max=self.max_model_len - 1)]
        return Step(batch.input_ids, requests, batch.query_start_loc[1:] - 1 - rejected, following)

    def _draft(self, batch: Any, sampled: list[list[int]]) -> None:
        states, requests = self.req_states, batch.idx_mapping_np
        lengths = states.total_len.numpy()[requests]
        # The step that verifies them samples one more token.
        room = np.minimum(states.max_seq_len[requests], self.max_model_len) - lengths - 1
        room = np.minimum(room, self._most_next) * [bool(tokens) for tokens in sampled]
        for req_id in batch.req_ids:
            self._drafts.pop(req_id, None)
        if not len(rows := np.flatnonzero(room > 0)):
            return
        known = states.all_token_ids.numpy()
        chains = Chains(
            requests=torch.from_numpy(requests[rows]),
            table_rows=torch.from_numpy(rows),
            lengths=torch.from_numpy(lengths[rows]),
            context=self.max_model_len,
            histories=[known[requests[row], : lengths[row]] for row in rows],
        )
        for row, drafts in zip(rows, self._speculator.draft(chains, room[rows]), strict=True):
            if drafts:
                self._drafts[batch.req_ids[row]] = drafts
