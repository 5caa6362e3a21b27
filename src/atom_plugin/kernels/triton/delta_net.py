"""The Triton back end's gated delta net: a token at a time for decodes, in chunks for prefills."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from atom_plugin.contract import LONGEST_DECODE, DeltaNetSpec, Limits, RecurrentCache
from atom_plugin.kernels import interface
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.interface import DeltaNetWeights, Unsupported
from atom_plugin.kernels.triton import delta_chunk_kernels, delta_net_kernels
from atom_plugin.kernels.triton.delta_net_kernels import Sizes
from atom_plugin.kernels.triton.plan import DevicePlan

_HEADS = 16  # that one program convolves
_VALUES = 32  # of a head's state, that one program holds in registers
_CHUNK = 16  # With more tokens, `scan` spills registers.
_WIDEST_KEY = 128


class TritonDeltaNet:
    def __init__(self, spec: DeltaNetSpec, weights: DeltaNetWeights, gpu: Gpu) -> None:
        if spec.key_dim > _WIDEST_KEY or spec.max_drafts >= LONGEST_DECODE:
            raise Unsupported(f"it takes keys of {_WIDEST_KEY}, and {LONGEST_DECODE - 1} drafts")
        self._spec, self._device, self._eps = spec, gpu.device, weights.eps
        tensors = weights.conv_weight, weights.decay_rate, weights.dt_bias, weights.norm_weight
        self._weights = tuple(each.to(gpu.device).contiguous() for each in tensors)
        self._sizes = Sizes(*(getattr(spec, name) for name in Sizes._fields))
        self._keys = max(16, next_power_of_2(spec.key_dim))
        self._tiles = spec.value_heads, cdiv(spec.value_dim, _VALUES)

    def new_plan(self, limits: Limits) -> interface.Plan:
        return DevicePlan(limits, self._device)

    def workspace_bytes(self, limits: Limits) -> int:
        spec, chunks = self._spec, limits.tokens // _CHUNK + limits.sequences
        for_tokens = limits.tokens * (spec.prepared_size + spec.value_size)
        return 4 * (for_tokens + chunks * spec.value_heads * _CHUNK**2)

    def run(self, out: Tensor, x: Tensor, cache: RecurrentCache, plan: interface.Plan) -> None:
        spec, plan = self._spec, DevicePlan.of(plan)
        if not (len(x) and plan.sequences):
            return
        slots, table = (*cache.slots(spec), cache.memory.stride(0)), plan.block_table
        step = plan.query_start, plan.seq_lens, table, table.stride(0), cache.block_size
        prepared = x.new_empty((len(x), spec.prepared_size), dtype=torch.float32)
        results = prepared.new_empty((len(x), spec.value_size))
        by_token = len(x), cdiv(2 * spec.key_heads + spec.value_heads, _HEADS)
        shared: dict[str, Any] = {
            "slots": slots,
            "step": step,
            "sequences": plan.sequences,
            "SIZES": self._sizes,
            "SEQUENCES": next_power_of_2(plan.limits.sequences),
            "HEADS": _HEADS,
            "FEATURES": next_power_of_2(max(spec.key_dim, spec.value_dim)),
        }
        delta_net_kernels.prepare[by_token](prepared, x, x.stride(0), self._weights, **shared)
        by_sequence = plan.sequences, *self._tiles
        delta_net_kernels.recur[by_sequence](
            results,
            prepared,
            slots,
            step,
            SIZES=self._sizes,
            LONGEST=LONGEST_DECODE if plan.prefills else 0,
            KEYS=self._keys,
            VALUES=_VALUES,
        )
        if plan.prefills:
            self._run_prefills(results, prepared, slots, step, plan)
        delta_net_kernels.finish[by_token](
            out,
            out.stride(0),
            results,
            prepared,
            x,
            x.stride(0),
            self._weights,
            self._eps,
            **shared,
        )

    def _run_prefills(
        self, results: Tensor, prepared: Tensor, slots: tuple, step: tuple, plan: DevicePlan
    ) -> None:
        prefills, chunks = plan.memo("delta chunks", lambda: _chunked(plan))
        by_chunk = len(chunks) // 2, self._spec.value_heads
        inverses = results.new_empty((*by_chunk, _CHUNK, _CHUNK))
        sizes = {"SIZES": self._sizes, "KEYS": self._keys, "CHUNK": _CHUNK}
        levels = _CHUNK.bit_length() - 1
        delta_chunk_kernels.invert[by_chunk](inverses, prepared, chunks, LEVELS=levels, **sizes)
        by_prefill = len(plan.prefills), *self._tiles
        delta_chunk_kernels.scan[by_prefill](
            results,
            prepared,
            inverses,
            prefills,
            slots,
            step,
            VALUES=_VALUES,
            num_stages=1,
            **sizes,
        )


def _chunked(plan: DevicePlan) -> tuple[Tensor, Tensor]:
    """The lists of pairs that `scan` and `invert` take."""
    prefills: list[int] = []
    chunks: list[int] = []
    for prefill in plan.prefills:
        prefills += prefill.sequence, len(chunks) // 2
        for first in range(prefill.rows.start, prefill.rows.stop, _CHUNK):
            chunks += first, min(_CHUNK, prefill.rows.stop - first)
    return plan.upload(prefills), plan.upload(chunks)
