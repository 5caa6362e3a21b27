"""Hands SGLang's KV memory and each step's layout to our attention kernels."""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_disagg
from torch import Tensor

from atom_plugin.contract import AttentionSpec, Batch, KVCache, RecurrentCache
from atom_plugin.hosts.features import Feature, refuse
from atom_plugin.hosts.report import require_ours
from atom_plugin.hosts.sglang.model import kv_pools, recurrent
from atom_plugin.hosts.sglang.model.wrapper import AtomModel, step_limits
from atom_plugin.hosts.sglang.startup import refusals
from atom_plugin.kernels.interface import Plan
from atom_plugin.kernels.selection import backend
from atom_plugin.layers.state import PagedKV, RecurrentState, layer_of
from atom_plugin.speculation.drafter import PREFIX


class AtomAttentionBackend(AttentionBackend):
    """Plans every step. Our models then call the kernels themselves; SGLang's call `forward`."""

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = pool = runner.token_to_kv_pool
        is_mixed = isinstance(pool, SWAKVPool | HybridLinearKVPool)
        require_ours("KV pool", type(pool.full_kv_pool if is_mixed else pool), kv_pools.LazyPool)
        self.slots_by_request = runner.req_to_token_pool.req_to_token
        self.page_size = pool.page_size
        limits = step_limits(runner.model_config.context_len)
        self._counting = torch.arange(limits.sequences + 1, device=runner.device)
        self._limits = limits
        self.planned_tokens = 0  # of the target's last step, with a graph's padding
        self.plans: dict[bool, Plan] = {}  # by whether the layers have the pool for windows
        self.recurrent_plan: Plan | None = None
        self._layers: dict[int, tuple[Any, KVCache, Plan]] = {}  # of a model of SGLang's own
        if isinstance(runner.model, AtomModel):
            runner.model.bind(self._memory_by_name)
            runner.model.decoder.bind_recurrent(self._slots_by_name)
            return
        layers = [each for each in runner.model.modules() if isinstance(each, RadixAttention)]
        refusals.check_host_model(runner.model, layers)
        for layer in layers:
            spec = _spec(layer, runner.dtype)
            state = PagedKV(spec, backend().attention(spec))
            cache, plan = self._memory_of(layer.layer_id, state)
            self._layers[layer.layer_id] = state.kernel, cache, plan

    def _memory_by_name(self, name: str, state: PagedKV) -> tuple[KVCache, Plan]:
        return self._memory_of(None if name.startswith(PREFIX) else layer_of(name), state)

    def _slots_by_name(self, name: str, state: RecurrentState) -> tuple[RecurrentCache, Plan]:
        self.recurrent_plan = self.recurrent_plan or state.kernel.new_plan(self._limits)
        return recurrent.cache_of(self.req_to_token_pool, layer_of(name)), self.recurrent_plan

    def _memory_of(self, layer: int | None, state: PagedKV) -> tuple[KVCache, Plan]:
        pool = self.token_to_kv_pool
        slides = isinstance(pool, SWAKVPool) and layer is not None and pool.layers_mapping[layer][1]
        cache = kv_pools.views(pool, layer, state.spec, get_disagg().disaggregation_mode != "null")
        state.kernel = backend().for_cache(state.kernel, cache)
        if slides not in self.plans:
            self.plans[slides] = state.kernel.new_plan(self._limits)
        return cache, self.plans[slides]

    def init_forward_metadata(self, forward_batch: Any) -> None:
        step, query_start_cpu = forward_batch, None
        lengths, lengths_cpu = step.seq_lens, step.seq_lens_cpu
        if step.forward_mode.is_decode():
            query_start, max_query_len = self._counting[: step.batch_size + 1], 1
        elif step.forward_mode.is_target_verify():  # whose lengths leave its own tokens out
            max_query_len = step.spec_info.draft_token_num
            query_start = self._counting[: step.batch_size + 1] * max_query_len
            lengths = lengths + max_query_len
            if lengths_cpu is not None:
                lengths_cpu = lengths_cpu + max_query_len
        else:
            query_start = torch.cat([self._counting[:1], step.extend_seq_lens.cumsum(0)])
            max_query_len = max(step.extend_seq_lens_cpu)
            query_start_cpu = torch.tensor([0, *step.extend_seq_lens_cpu], device="cpu").cumsum(0)
        longest = step.spec_info.longest if lengths_cpu is None else int(lengths_cpu.max())
        self.planned_tokens = len(step.positions)
        self._update_plans(
            Batch(
                query_start,
                lengths,
                step.positions,
                self._table(step.req_pool_indices, longest),
                step.out_cache_loc,
                max_query_len,
                query_start_cpu,
                lengths_cpu,
            ),
            step.req_pool_indices,
        )

    def plan_chains(self, requests: Tensor, starts: Tensor, positions: Tensor) -> None:
        """On a CPU, a verify step whose rows differ in length."""
        widths, lengths = starts.diff(), positions[starts[1:] - 1] + 1
        slots = self.slots_by_request[requests.repeat_interleave(widths), positions]
        table = self._table(requests, int(lengths.max()))
        self._update_plans(
            Batch(starts, lengths, positions, table, slots, int(widths.max())), requests
        )

    def show_tables(self, requests: Tensor, longest: int) -> None:
        """Plans a step of no tokens, from which a drafter takes the block tables."""
        zeros, nothing = self._counting.new_zeros(len(requests) + 1), self._counting[:0]
        table = self._table(requests, longest)
        self._update_plans(Batch(zeros, zeros[1:], nothing, table, nothing, 0), requests)

    def _table(self, requests: Tensor, longest: int) -> Tensor:
        return self.slots_by_request[:, : longest : self.page_size].index_select(0, requests)

    def _update_plans(self, batch: Batch, requests: Tensor) -> None:
        """Here the block table holds the slot at which each page starts."""

        def in_pages(slots: Tensor) -> Tensor:
            return slots if self.page_size == 1 else slots // self.page_size

        for slides, plan in self.plans.items():
            table, slots = batch.block_table, batch.slots
            if slides:
                translate = self.token_to_kv_pool.translate_loc_from_full_to_swa
                table, slots = translate(table), translate(slots)
            plan.update(dataclasses.replace(batch, block_table=in_pages(table), slots=slots))
        if self.recurrent_plan:
            table = self.req_to_token_pool.get_mamba_indices(requests)[:, None]
            self.recurrent_plan.update(dataclasses.replace(batch, block_table=table))

    def forward(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **variants: Any,
    ) -> Tensor:
        refuse({Feature.ATTENTION_VARIANT: any(x is not None for x in variants.values())})
        kernel, cache, plan = self._layers[layer.layer_id]
        q = _rows(q)
        if save_kv_cache and k is not None and v is not None:
            kernel.rotate_and_cache(q, _rows(k), _rows(v), None, cache, plan)
        out = torch.empty_like(q)
        kernel.run(out, q, cache, plan)
        return out


def _spec(layer: Any, dtype: torch.dtype) -> AttentionSpec:
    # SGLang's window leaves out the token itself.
    window = layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else None
    heads, kv_heads = layer.tp_q_head_num, layer.tp_k_head_num
    return AttentionSpec(heads, kv_heads, layer.head_dim, layer.scaling, dtype, window)


def _rows(x: Tensor) -> Tensor:
    return x.flatten(1).contiguous()
