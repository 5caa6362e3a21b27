"""The embedding and the LM head. The ranks divide the rows of both."""

from typing import Protocol

import torch
from torch import Tensor

from atom_plugin.contract import TensorParallelGroup
from atom_plugin.kernels.interface import Vocabulary
from atom_plugin.layers.builder import Builder
from atom_plugin.log import logger
from atom_plugin.weights.matrices import View

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Embedding(Protocol):
    def embed(self, out: Tensor, token_ids: Tensor) -> None: ...


class _DividedEmbedding:
    """Each rank looks up the tokens that it holds, and gives zeros for the rest."""

    def __init__(
        self, build: Builder, table: Vocabulary, vocab_size: int, hidden_size: int
    ) -> None:
        self._build, self._table, self._vocab_size = build, table, vocab_size
        self._held = _held_rows(vocab_size, build.tp_group)
        self._partial = build.buffer("update", hidden_size)  # No block is running.

    def embed(self, out: Tensor, token_ids: Tensor) -> None:
        build, partial = self._build, self._partial[: len(token_ids)]
        build.backend.embed_part(partial, token_ids, self._table, self._held, self._vocab_size)
        build.backend.copy(out, build.all_reduce(partial))


class LmHead:
    """`table` holds this rank's rows, as `own_rows` cuts them."""

    def __init__(self, table: Vocabulary, vocab_size: int, tp_group: TensorParallelGroup) -> None:
        self._table, self._vocab_size, self._tp_group = table, vocab_size, tp_group

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        shape = hidden.shape[0], self._vocab_size
        if out is None:
            out = hidden.new_empty(shape, dtype=torch.float32)
        elif out.shape != shape or out.dtype != torch.float32:
            raise ValueError(f"fp32 logits of {shape} do not fit {out.dtype}{list(out.shape)}")
        if self._tp_group.size == 1:
            self._table.logits(out, hidden)
            return out
        own = out.new_empty((len(out), -(-self._vocab_size // self._tp_group.size)))
        self._table.logits(own, hidden)
        return self._tp_group.all_gather_into(out, own)


def own_rows(head: View, tp_group: TensorParallelGroup) -> View:
    held = _held_rows(len(head), tp_group)
    if held.stop <= len(head):
        return head[..., held.start : held.stop, :]
    return head[..., [row % len(head) for row in held], :]


def _held_rows(vocab_size: int, tp_group: TensorParallelGroup) -> range:
    """A gather needs equal parts, so the last may run past the end."""
    count = -(-vocab_size // tp_group.size)
    return range(tp_group.rank * count, (tp_group.rank + 1) * count)


class EmbeddingAndHead:
    """A stage of a pipeline loads only the end that it has, or neither."""

    embedding: Embedding

    def __init__(
        self,
        build: Builder,
        vocab_size: int,
        hidden_size: int,
        *,
        tied: bool,
        has_embedding: bool,
        has_head: bool,
        logit_scale: float,
        soft_cap: float | None,
        pools: bool = False,  # The checkpoint need have no head, and none is loaded.
    ) -> None:
        if pools and (EMBEDDING in build.matrices or not tied):
            build.checkpoint.skip("lm_head.")
            tied = True
        table, head = _views(build, vocab_size, hidden_size, tied)

        def pack(view: View, as_stored: bool = False) -> Vocabulary:
            loaded = build.matrices.load(own_rows(view, build.tp_group), as_stored)
            return build.backend.vocabulary(loaded, logit_scale, soft_cap)

        if has_embedding:
            # An embedding of its own is read a row at a time, so quantising it would gain no speed.
            self.embedding = packed = pack(table, as_stored=pools or table is not head)
            if build.tp_group.size > 1:
                self.embedding = _DividedEmbedding(build, packed, vocab_size, hidden_size)
        if has_head and not pools:
            packed = packed if has_embedding and table is head else pack(head)
            self.lm_head = LmHead(packed, vocab_size, build.tp_group)


def _views(build: Builder, vocab_size: int, hidden_size: int, tied: bool) -> tuple[View, View]:
    """The embedding and the head. A tied table is stored under either name, or under both."""
    matrices = build.matrices
    stored = [name for name in (EMBEDDING, HEAD) if name in matrices or not tied] or [EMBEDDING]
    views = [matrices.view(name, vocab_size, hidden_size) for name in stored]
    table, head = views[0], views[-1]
    if tied and table is not head and isinstance(table, Tensor) and isinstance(head, Tensor):
        if table.is_meta or torch.equal(table, head):
            return table, table
        if build.tp_group.rank == 0:
            logger.warning(
                "atom: config.json sets tie_word_embeddings, but the stored lm_head.weight"
                " differs from the embedding. We use it, as transformers does"
            )
    return table, head
