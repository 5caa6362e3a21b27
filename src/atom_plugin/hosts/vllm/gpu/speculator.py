"""Our drafters under vLLM's GPU runner, which verifies the drafts itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from atom_plugin.hosts.seams import Seam, fields
from atom_plugin.speculation.drafter import NO_DRAFT, Chains, Step
from atom_plugin.speculation.histories import Histories
from atom_plugin.speculation.speculator import Speculator

_RUNNER = "vllm.v1.worker.gpu.model_runner"
CHOICE = Seam(
    f"{_RUNNER}:init_speculator", "our drafters take the place of vLLM's", ("vllm_config",)
)
SEAMS = (
    CHOICE,
    *fields(f"{_RUNNER}:GPUModelRunner", "use_aux_hidden_state_outputs", "our model keeps its own"),
)


def choose(stock: Callable[..., Any], vllm_config: Any, *args: Any) -> Any:
    """vLLM's own n-gram lookup runs on the device, where ours would wait for it."""
    if vllm_config.speculative_config.method.startswith("ngram"):
        return stock(vllm_config, *args)
    return AtomSpeculator(vllm_config)


class AtomSpeculator(BaseSpeculator):
    """No draft is captured in a graph. A head's launches hide behind the target's step."""

    ours: Speculator  # once the model is loaded

    def __init__(self, vllm_config: Any) -> None:
        self._context = vllm_config.model_config.max_model_len
        self._histories = Histories(vllm_config.scheduler_config.max_num_seqs, self._context)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        pass

    def capture(self) -> None:
        pass

    def update_max_model_len(self, max_model_len: int) -> None:
        self._context = max_model_len

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        if self.ours.drafter.reads_histories:
            self._histories.clear(req_index)
            self._histories.extend(req_index, new_req_data.prefill_token_ids)

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,
        aux_hidden_states: Any,
        num_sampled: Tensor,
        num_rejected: Tensor,
        last_sampled: Tensor,
        next_prefill_tokens: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        *,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **_: Any,
    ) -> Tensor:
        batch, rows, drafter = input_batch, input_batch.num_reqs, self.ours.drafter
        requests = batch.idx_mapping[:rows].long()
        step = Step(
            batch.input_ids[: batch.num_tokens_after_padding],
            requests,
            last_kept=(batch.query_start_loc[1 : rows + 1] - 1 - num_rejected).long(),
            next_tokens=torch.where(
                num_sampled > 0, last_sampled[requests, 0], next_prefill_tokens[0, requests]
            ),
        )
        drafter.follow(step)
        drafts = requests.new_full((rows, self.ours.max_drafts), NO_DRAFT)
        if dummy_run:
            if not attn_metadata:  # vLLM is measuring memory
                drafter.rehearse(step.token_ids[:rows])
            return drafts
        lengths = batch.seq_lens[:rows] - num_rejected + 1
        chains = Chains(
            requests, torch.arange(rows, device=requests.device), lengths, self._context
        )
        if drafter.reads_histories:
            chains = self._with_histories(chains, batch, step, num_sampled.tolist())
        count = self.ours.max_drafts if num_speculative_tokens is None else num_speculative_tokens
        if len(chains.requests):
            drafts[chains.table_rows, :count] = self.ours.draft_all(chains, count)
        return drafts

    def _with_histories(self, every: Chains, batch: Any, step: Step, counts: list[int]) -> Chains:
        """Only the rows that have sampled. Their accepted drafts were this step's inputs."""
        inputs, rows = step.token_ids.tolist(), [row for row, n in enumerate(counts) if n]
        last_kept, next_tokens = step.last_kept.tolist(), step.next_tokens.tolist()
        for row in rows:
            accepted = inputs[last_kept[row] + 2 - counts[row] : last_kept[row] + 1]
            self._histories.extend(batch.idx_mapping_np[row], [*accepted, next_tokens[row]])
        histories = [self._histories[request] for request in batch.idx_mapping_np[rows]]
        return Chains(
            every.requests[rows],
            every.table_rows[rows],
            every.lengths[rows],
            every.context,
            histories,
        )
