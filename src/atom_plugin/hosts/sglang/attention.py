"""Hands SGLang's KV memory and each step's layout to our attention kernels."""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from torch import Tensor

from atom_plugin.contract import AttentionSpec, Batch
from atom_plugin.hosts.features import Feature, refuse
from atom_plugin.hosts.report import require_ours
from atom_plugin.hosts.sglang import kv_pools, refusals
from atom_plugin.hosts.sglang.model import AtomModel, step_limits
from atom_plugin.kernels.interface import Plan
from atom_plugin.kernels.selection import backend


class AtomAttentionBackend(AttentionBackend):
    """Plans every step. Our models then call the kernels themselves; SGLang's call `forward`."""

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = pool = runner.token_to_kv_pool
        windowed = isinstance(pool, SWAKVPool)
        require_ours("KV pool", type(pool.full_kv_pool if windowed else pool), kv_pools.LazyPool)
        self._slots_by_request = runner.req_to_token_pool.req_to_token
        self._page_size = pool.page_size
        limits = step_limits(runner.model_config.context_len)
        self._counting = torch.arange(limits.sequences + 1, device=runner.device)
        if isinstance(runner.model, AtomModel):
            ours = list(enumerate(runner.model.decoder.attention_layers))
            specs = {i: each.spec for i, each in ours}
            kernels: dict[int, Any] = {i: each.kernel for i, each in ours}
        else:
            layers = [m for m in runner.model.modules() if isinstance(m, RadixAttention)]
            refusals.check_host_model(runner.model, layers)
            specs = {m.layer_id: _spec(m, runner.dtype) for m in layers}
            kernels = {i: backend().attention(spec) for i, spec in specs.items()}
        new_plan = kernels[min(kernels)].new_plan
        self._plan, self._window_plan = new_plan(limits), new_plan(limits) if windowed else None

        def plan_of(layer: int) -> Plan:
            if self._window_plan and pool.layers_mapping[layer][1]:
                return self._window_plan
            return self._plan

        self._layers = {
            i: (kernels[i], kv_pools.views(pool, i, specs[i]), plan_of(i)) for i in specs
        }
        if isinstance(runner.model, AtomModel):
            runner.model.decoder.bind([(cache, plan) for _, cache, plan in self._layers.values()])

    def init_forward_metadata(self, forward_batch: Any) -> None:
        step = forward_batch
        if step.forward_mode.is_decode():
            query_start, max_query_len = self._counting[: step.batch_size + 1], 1
        else:
            query_start = torch.cat([self._counting[:1], step.extend_seq_lens.cumsum(0)])
            max_query_len = max(step.extend_seq_lens_cpu)
        longest = int(step.seq_lens_cpu.max())
        table = self._slots_by_request[:, : longest : self._page_size]
        table = table.index_select(0, step.req_pool_indices)
        self._update_plans(
            Batch(
                query_start, step.seq_lens, step.positions, table, step.out_cache_loc, max_query_len
            )
        )

    def _update_plans(self, batch: Batch) -> None:
        """Here the block table holds the slot at which each page starts."""

        def in_pages(slots: Tensor) -> Tensor:
            return slots if self._page_size == 1 else slots // self._page_size

        if self._window_plan:
            translate = self.token_to_kv_pool.translate_loc_from_full_to_swa
            table, slots = in_pages(translate(batch.block_table)), translate(batch.slots)
            self._window_plan.update(dataclasses.replace(batch, block_table=table, slots=slots))
        batch.block_table = in_pages(batch.block_table)
        self._plan.update(batch)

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
