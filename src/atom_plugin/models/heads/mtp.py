"""Multi-token prediction (MTP): one more block, which the checkpoint stores with the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from atom_plugin.layers.block import Stream
from atom_plugin.layers.state import paged
from atom_plugin.models.family import Family
from atom_plugin.models.heads.head import Head, HeadOutput
from atom_plugin.models.model import Model


@dataclass(frozen=True)
class Layout:
    """Where a checkpoint keeps it. All but `prefix` follow the prefix in a tensor's name."""

    prefix: str
    block: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    layer: int
    fields: Mapping[str, Any]  # that the block has in place of the model's


def after_last_layer(layer: int) -> Layout:
    """DeepSeek's and GLM's. It has experts, and an indexer of its own."""
    fields = {"num_nextn_predict_layers": 0, "first_k_dense_replace": 0, "index_topk_freq": 1}
    unlisted = dict.fromkeys(["mlp_layer_types", "indexer_types", "index_topk_pattern"])
    parts = "", ".enorm", ".hnorm", ".eh_proj", ".shared_head.norm"
    return Layout(f"model.layers.{layer}", *parts, layer, fields | unlisted)


QWEN = Layout(
    prefix="mtp",
    block=".layers.0",
    embedding_norm=".pre_fc_norm_embedding",
    hidden_norm=".pre_fc_norm_hidden",
    projection=".fc",
    final_norm=".norm",
    layer=0,
    fields={"layer_types": ["full_attention"], "mlp_only_layers": [], "decoder_sparse_step": 1},
)


class MtpHead(Head):
    def __init__(self, family: Family, target: Model, layout: Layout) -> None:
        super().__init__(family, target)
        build, hidden_size, name = self.build, family.hidden_size, layout.prefix
        self._enorm = family.norm(name + layout.embedding_norm)
        self._hnorm = family.norm(name + layout.hidden_norm)
        eh_proj = build.column_parallel(name + layout.projection, hidden_size, 2 * hidden_size)
        self._eh_proj = build.backend.linear(eh_proj)
        self._block = family.block(name + layout.block, layout.layer)
        self._final_norm = family.norm(name + layout.final_norm)
        build.checkpoint.skip(f"{name}.embed_tokens.", f"{name}.shared_head.head.")  # the target's
        self.state = paged(self._block.state)

    def _run(self, stream: Stream, joined: Tensor) -> HeadOutput:
        embedded, hidden = joined.chunk(2, dim=1)
        self._enorm(embedded, embedded)
        self._hnorm(hidden, hidden)
        self._eh_proj(stream.hidden(), joined)
        self._block(stream)
        normed = stream.normed(self._final_norm)
        return HeadOutput(normed, normed)
