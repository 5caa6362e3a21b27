"""The indexer of sparse attention: which kernels a step launches, and on what grid."""

from torch import Tensor
from triton import cdiv

from atom_plugin.contract import KVCache, Limits
from atom_plugin.kernels import interface
from atom_plugin.kernels.triton import indexer_kernels as kernels
from atom_plugin.kernels.triton.attention import CacheWriter
from atom_plugin.kernels.triton.plan import DevicePlan, Prefill, rows_between
from atom_plugin.kernels.triton.tiles import PROGRAMS_PER_UNIT, dot_size

_MOST_SCORES = 64 << 20  # tokens are taken in waves whose scores fit this, however long the chunk
_SCORED_KEYS = 32


class TritonIndexer(CacheWriter):
    def workspace_bytes(self, limits: Limits) -> int:
        width = _aligned(limits.context)
        return 4 * min(limits.tokens * width, max(width, _MOST_SCORES))

    def select(
        self, selected: Tensor, q: Tensor, weights: Tensor, cache: KVCache, plan: interface.Plan
    ) -> None:
        step, top = DevicePlan.of(plan), selected.shape[1]
        if step.sequences == 0:
            return

        def in_waves(rows: slice, longest: int, prefill: Prefill | None) -> None:
            if longest <= top:  # every key is kept
                return self._keep_best(selected[rows], None, step.from_token(rows.start))
            size = max(1, _MOST_SCORES // _aligned(longest))
            for first in range(rows.start, rows.stop, size):
                wave, part = slice(first, min(first + size, rows.stop)), step.from_token(first)
                scores = self._score(q[wave], weights[wave], cache, part, longest, prefill)
                self._keep_best(selected[wave], scores, part)
                del scores  # before the next wave's are made

        long = [prefill for prefill in step.prefills if prefill.length > top]
        for prefill in long:
            in_waves(prefill.rows, prefill.length, prefill)
        for rows in rows_between(long, len(q)):
            in_waves(rows, step.longest_among(rows), None)

    def _score(
        self,
        q: Tensor,
        weights: Tensor,
        cache: KVCache,
        step: DevicePlan,
        longest: int,
        prefill: Prefill | None,
    ) -> Tensor:
        """Gives fp32 [tokens, keys]. A `prefill` is the one that all the tokens belong to."""
        spec, scores = self._spec, weights.new_empty((len(q), _aligned(longest)))
        splits = cdiv(self._gpu.compute_units * PROGRAMS_PER_UNIT, len(q))
        kernels.score_keys[len(q), min(splits, cdiv(longest, _SCORED_KEYS))](
            scores,
            q,
            weights,
            cache.keys,
            *step.layout,
            scores.stride(0),
            q.stride(0),
            weights.stride(0),
            cache.keys.stride()[:3],
            HEADS=spec.heads,
            WIDTH=spec.head_dim,
            TOP=spec.index_topk,
            BLOCK_SIZE=cache.keys.shape[2],
            ROWS=dot_size(spec.heads),
            KEYS=_SCORED_KEYS,
            COLUMNS=self._columns,
            num_stages=1,
        )
        return scores

    def _keep_best(self, selected: Tensor, scores: Tensor | None, step: DevicePlan) -> None:
        """No scores are needed where no token has more keys than it keeps."""
        kernels.keep_best[(len(selected),)](
            selected,
            scores,
            step.key_counts,
            step.first_token,
            selected.stride(0),
            0 if scores is None else scores.stride(0),
            TOP=selected.shape[1],
            KEYS=min(1024, max(256, dot_size(selected.shape[1]))),
        )


def _aligned(keys: int) -> int:
    """To a multiple of 16, or Triton would compile again for a row's stride."""
    return keys + -keys % 16
