"""vLLM's CPU runner, with a short path for a step that only decodes.

It leaves the runner's record of each request as an ordinary step would, so the two can alternate.
"""

import dataclasses
import functools
import operator
from typing import Any

import numpy as np
import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from atom_plugin.hosts import steady_decode
from atom_plugin.hosts.steady_decode import MOST_ROWS, DecodeStep, Group, SteadyDecode
from atom_plugin.hosts.vllm import HOST

# What a steady step may hold. Every other field, such as new requests or a grammar, must be empty.
_ALLOWED = """
    scheduled_cached_reqs num_scheduled_tokens total_num_scheduled_tokens new_block_ids_to_zero
    kv_cache_block_copies num_common_prefix_blocks iteration_details encoder_cache_epoch
""".split()  # noqa: SIM905
_other_fields = operator.attrgetter(
    *(each.name for each in dataclasses.fields(SchedulerOutput) if each.name not in _ALLOWED)
)


class SteadyRunner(StandaloneCPUModelRunner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._run: _Run | None = None
        self._output: ModelRunnerOutput | None = None  # until vLLM asks for the samples

    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        step, req_ids = scheduler_output, scheduler_output.scheduled_cached_reqs.req_ids
        has_new_blocks = any(step.scheduled_cached_reqs.new_block_ids)
        if (
            step.total_num_scheduled_tokens != len(req_ids)
            or any(_other_fields(step))
            or (has_new_blocks and self.model_config.is_hybrid)
        ):
            self._run = None
        elif self._run is None or self._run.req_ids != req_ids:
            self._run = self._start_run(step.scheduled_cached_reqs)
        if self._run is None:
            return super().execute_model(step, *args, **kwargs)
        self.update_requests(step)
        tokens = self._run.advance(has_new_blocks)
        self._output = ModelRunnerOutput(req_ids=list(req_ids), sampled_token_ids=tokens)
        return None

    def sample_tokens(self, grammar_output: Any) -> Any:
        if self._output is None:
            return super().sample_tokens(grammar_output)
        output, self._output = self._output, None
        return output

    def _start_run(self, cached: Any) -> "_Run | None":
        if not 0 < len(cached.req_ids) <= MOST_ROWS or not self._can_be_steady:
            return None
        states = self.req_states
        requests = np.array([states.req_id_to_index[req_id] for req_id in cached.req_ids])
        in_prompt = (states.prefill_len_np[requests] > cached.num_computed_tokens).any()
        if in_prompt or self.sampler.get_logprobs_dims(requests) is not None:
            return None
        if self.lora_config:
            adapters = self.lora_state.get_activate_loras(cached.req_ids)
            self.lora_manager.point(adapters, self.lora_state.lora_ids[requests])
        return _Run(self, self._steady.enter(len(requests)), list(cached.req_ids), requests)

    @functools.cached_property
    def _can_be_steady(self) -> bool:
        """These are the runner's other duties in a step."""
        sampler = self.sampler
        return (
            steady_decode.can_serve(HOST, self.model)
            and self.parallel_config.data_parallel_size == 1  # or it keeps in step with others
            and self.vllm_config.kv_transfer_config is None
            and getattr(self, "masked_token_ids", None) is None  # since vLLM 0.35
            and sampler.trace_replay_state is None
            and not sampler.return_sampling_mask
            and not sampler.compute_nans
        )

    @functools.cached_property
    def _steady(self) -> SteadyDecode:
        model = self.model
        states = {**model.state, **model.decoder.recurrent_state}
        plans = {model.caches[name].layer_name: s.binding[1] for name, s in states.items()}
        groups = [
            Group(list({plans[name] for name in group.layer_names}), table.shape[1])
            for group, table in zip(
                self.kv_cache_config.kv_cache_groups, self.block_tables.block_tables, strict=True
            )
        ]
        return SteadyDecode(model.decoder, groups, top_p_of_whole=False)


class _Run:
    """Consecutive steps of the same requests. `requests` has the runner's index of each."""

    def __init__(
        self, runner: SteadyRunner, step: DecodeStep, req_ids: list[str], requests: np.ndarray
    ) -> None:
        self.req_ids, self._step, self._requests = req_ids, step, requests
        self._sampler, self._tables = runner.sampler, runner.block_tables
        self._edits_logits = bool(self._sampler.needs_logits_processing[requests].any())
        asked = self._sampler.sampling_states
        step.temperature[:] = asked.temperature_np[requests]
        step.top_k[:] = asked.top_k_np[requests]
        step.top_p[:] = asked.top_p_np[requests]
        step.min_p[:] = asked.min_p_np[requests]
        step.seeds[:] = asked.seeds_np[requests]
        if rope := runner.model_state.rope_state:
            step.rope_offsets[:] = rope.prefill_delta.numpy()[requests]
        self._has_tables = False

        # An element of a memoryview costs less than any call into numpy.
        states = runner.req_states
        self._indices: list[int] = requests.tolist()
        self._computed = states.num_computed_tokens_np.data
        self._lengths = states.total_len.numpy().data
        self._last_sampled = states.last_sampled_tokens.numpy().data
        self._known_ids = states.all_token_ids.numpy().data
        self._context = states.all_token_ids.shape[1]
        self._inputs = step.token_ids.data, step.positions.data, step.seq_lens.data
        self._groups = [
            (table.data, slots.data, size)
            for table, slots, size in zip(
                step.tables, step.slots, self._tables.block_sizes, strict=True
            )
        ]

    def advance(self, has_new_blocks: bool) -> list[list[int]]:
        """Runs a step, and gives what each request has sampled."""
        if has_new_blocks or not self._has_tables:
            self._copy_tables()
        token_ids, positions, seq_lens = self._inputs
        for row, request in enumerate(self._indices):
            token_ids[row] = self._last_sampled[request, 0]
            positions[row] = position = self._computed[request]
            seq_lens[row] = position + 1
            for table, slots, size in self._groups:
                slots[row] = table[row, position // size] * size + position % size
        self._step.forward()
        if self._edits_logits:
            self._edit_logits()
        sampled = []
        for request, token in zip(self._indices, self._step.sample(), strict=True):
            sampled.append([token])
            # A request whose row left nothing to sample may run one more step before it is ended.
            self._last_sampled[request, 0] = fed = max(token, 0)
            if (length := self._lengths[request]) < self._context:
                self._known_ids[request, length] = fed
            self._lengths[request] += 1
            self._computed[request] += 1
        return sampled

    def _copy_tables(self) -> None:
        """Blocks that a window has left may be another request's by now, but are never read."""
        widths = self._tables.num_blocks_np[:, self._requests].max(axis=1)
        for ours, hosts, width in zip(
            self._step.tables, self._tables.block_tables_np, widths, strict=True
        ):
            ours[:, :width] = hosts[self._requests, :width]
        self._has_tables = True

    def _edit_logits(self) -> None:
        """Biases, min_tokens, penalties and the like are applied by vLLM's own code."""
        step, requests = self._step, torch.from_numpy(self._requests)
        edited = self._sampler.apply_sampling_params(
            step.logits,
            requests,
            requests,
            self._requests,
            torch.from_numpy(step.positions),
            torch.from_numpy(step.token_ids),
            torch.zeros_like(requests),
            step.seq_lens,
            skip_top_k_top_p=True,
        )
        step.logits.copy_(edited)
