"""The embedding, which every rank holds whole, and the head, which the ranks divide."""

import torch
from torch import Tensor

from atom_plugin.layers.builder import Builder
from atom_plugin.log import logger
from atom_plugin.quantised import combine

_NAMES = ("model.embed_tokens.weight", "lm_head.weight")


class EmbeddingAndHead:
    def __init__(
        self, build: Builder, size: int, hidden: int, tied: bool, logit_scale: float
    ) -> None:
        self._size, self._ranks = size, build.ranks
        self._rows = -(-size // build.ranks.size)
        matrices, vocabulary = build.matrices, build.backend.vocabulary
        # A tied table is stored under either name, or under both.
        stored = [name for name in _NAMES if name in matrices or not tied] or _NAMES[:1]
        table, *_ = views = [matrices.view(name, size, hidden) for name in stored]
        if tied and len(views) > 1 and isinstance(table, Tensor) and isinstance(views[1], Tensor):
            if table.is_meta or torch.equal(table, views[1]):
                del views[1]
            elif build.ranks.rank == 0:
                logger.warning(
                    "atom: config.json sets tie_word_embeddings, but the stored lm_head.weight"
                    " differs from the embedding. We use it, as transformers does"
                )
        # An embedding of its own is read a row at a time, so quantising it would gain no speed.
        table = matrices.load(table, as_stored=len(views) > 1)
        self._head = embedding = vocabulary(table, logit_scale)
        self.embed = embedding.embed
        if len(views) > 1 or build.ranks.size > 1:
            first = build.ranks.rank * self._rows
            owned = views[-1][first : first + self._rows]
            if len(owned) < self._rows:  # a gather needs equal parts
                owned = combine([owned, views[-1][: self._rows - len(owned)]], torch.cat)
            self._head = vocabulary(matrices.load(owned), logit_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        out = hidden.new_empty((hidden.shape[0], self._rows), dtype=torch.float32)
        self._head.logits(out, hidden)
        if self._ranks.size == 1:
            return out
        return self._ranks.all_gather(out)[:, : self._size].contiguous()
