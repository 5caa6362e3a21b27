"""Latent attention: which kernels a step launches, and on what grid."""

import math

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from atom_plugin.contract import AttentionSpec, KVCache, Limits
from atom_plugin.kernels import interface
from atom_plugin.kernels.gpu import Gpu
from atom_plugin.kernels.triton import latent_kernels as kernels
from atom_plugin.kernels.triton.expanded import ExpandedAttention
from atom_plugin.kernels.triton.plan import DevicePlan
from atom_plugin.kernels.triton.tiles import PROGRAMS_PER_UNIT, dot_size, tiles_for

_LARGEST_LATENT = 512
_MERGED_ELEMENTS = 8192  # what one program takes, of all its splits together


class TritonLatentAttention(ExpandedAttention):
    def __init__(self, spec: AttentionSpec, gpu: Gpu) -> None:
        if spec.value_dim > _LARGEST_LATENT or spec.kv_heads > 1 or spec.sliding_window:
            raise interface.Unsupported(f"it takes one latent of up to {_LARGEST_LATENT}, whole")
        super().__init__(spec, gpu)
        self._tile = tiles_for(gpu.arch).latent

    def workspace_bytes(self, limits: Limits) -> int:
        parts = self._gpu.compute_units * PROGRAMS_PER_UNIT * self._tile.rows
        return max(4 * parts * (self._spec.value_dim + 1), super().workspace_bytes(limits))

    def run(
        self,
        out: Tensor,
        q: Tensor,
        cache: KVCache,
        plan: interface.Plan,
        selected: Tensor | None = None,
    ) -> None:
        step, spec, tile = DevicePlan.of(plan), self._spec, self._tile
        if step.sequences == 0 or q.shape[0] == 0:
            return
        grid, rest = (q.shape[0], cdiv(spec.heads, tile.rows)), spec.head_dim - spec.value_dim
        splits, partials, log_masses = self._splits(step, math.prod(grid)), None, None
        if splits > 1:
            log_masses = q.new_empty((len(q), splits, spec.heads), dtype=torch.float32)
            partials = log_masses.new_empty((*log_masses.shape, spec.value_dim))
        kernels.attend_latent[grid[0], grid[1], splits](
            out,
            q,
            cache.keys,
            selected,
            *step.layout,
            out.stride(0),
            q.stride(0),
            0 if selected is None else selected.stride(0),
            cache.keys.stride()[:3],
            spec.scale * self._key_scale * math.log2(math.e),
            self._value_scale,
            partials,
            log_masses,
            HEADS=spec.heads,
            LATENT=spec.value_dim,
            REST=rest,
            TOP=spec.index_topk,
            BLOCK_SIZE=cache.keys.shape[2],
            ROWS=tile.rows,
            KEYS=tile.columns,
            LATENT_COLUMNS=dot_size(spec.value_dim),
            REST_COLUMNS=dot_size(rest),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if partials is not None and log_masses is not None:
            merge_splits(out, partials, log_masses)


def merge_splits(out: Tensor, partials: Tensor, log_masses: Tensor) -> None:
    """`partials` is [rows, splits, heads, latent]. A token has a row for each group of heads."""
    rows, splits, group_heads, latent = partials.shape
    most_splits = max(4, next_power_of_2(splits))
    columns = min(_MERGED_ELEMENTS // most_splits, dot_size(latent))
    kernels.merge_latent[len(out), out.shape[1] // latent, cdiv(latent, columns)](
        out,
        partials,
        log_masses,
        splits,
        out.stride(0),
        GROUPS=rows // len(out),
        GROUP_HEADS=group_heads,
        LATENT=latent,
        MOST_SPLITS=most_splits,
        COLUMNS=columns,
    )
