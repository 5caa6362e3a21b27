"""The head of a model for sequence classification."""

import torch
from torch import Tensor

from atom_plugin.layers.builder import Builder


class Classifier:
    """Every rank holds all of it."""

    def __init__(self, build: Builder, labels: int, hidden_size: int) -> None:
        score = build.router_weights("score", labels, hidden_size, "score.bias" in build.checkpoint)
        self._table, self._bias = build.backend.vocabulary(score.weight), score.bias
        self._labels, self._dtype = labels, build.dtype

    def __call__(self, hidden: Tensor) -> Tensor:
        """fp32 [tokens, labels]."""
        scores = hidden.new_empty((len(hidden), self._labels), dtype=torch.float32)
        self._table.logits(scores, hidden.to(self._dtype))
        return scores if self._bias is None else scores + self._bias
