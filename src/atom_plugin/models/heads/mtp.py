"""Multi-token prediction (MTP) as DeepSeek and GLM store it: one more layer after the last."""

from torch import Tensor

from atom_plugin.layers.block import Stream
from atom_plugin.models.family import Family
from atom_plugin.models.heads.head import Head, HeadOutput
from atom_plugin.models.model import Model

# The layer has experts, and an indexer of its own. Lists of layers do not reach as far as it.
LAYER_CONFIG = {
    "num_nextn_predict_layers": 0,
    "first_k_dense_replace": 0,
    "index_topk_freq": 1,
    **dict.fromkeys(["mlp_layer_types", "indexer_types", "index_topk_pattern"]),
}


class MtpHead(Head):
    def __init__(self, family: Family, target: Model, layer: int) -> None:
        super().__init__(family, target)
        build, hidden_size, name = self.build, family.hidden_size, f"model.layers.{layer}"
        self._enorm, self._hnorm = family.norm(f"{name}.enorm"), family.norm(f"{name}.hnorm")
        eh_proj = build.column_parallel(f"{name}.eh_proj", hidden_size, 2 * hidden_size)
        self._eh_proj = build.backend.linear(eh_proj)
        self._block = family.block(name, layer)
        self._final_norm = family.norm(f"{name}.shared_head.norm")
        build.checkpoint.skip(f"{name}.embed_tokens.", f"{name}.shared_head.head.")  # the target's
        self.state = self._block.state

    def _run(self, stream: Stream, joined: Tensor) -> HeadOutput:
        embedded, hidden = joined.chunk(2, dim=1)
        self._enorm(embedded, embedded)
        self._hnorm(hidden, hidden)
        self._eh_proj(stream.hidden(), joined)
        self._block(stream)
        normed = stream.normed(self._final_norm)
        return HeadOutput(normed, normed)
