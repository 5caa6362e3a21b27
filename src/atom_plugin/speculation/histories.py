"""Each running request's tokens in host memory, where the host does not keep them so."""

from collections.abc import Sequence

import numpy as np


class Histories:
    def __init__(self, requests: int, longest: int) -> None:
        self._tokens = np.zeros((requests, longest), dtype=np.int32)
        self._lengths = [0] * requests

    def __getitem__(self, request: int) -> np.ndarray:
        return self._tokens[request, : self._lengths[request]]

    def clear(self, request: int) -> None:
        self._lengths[request] = 0

    def extend(self, request: int, tokens: Sequence[int]) -> None:
        """A request that has ended or failed may run one more step, on any real token."""
        room = self._tokens[request, self._lengths[request] :][: len(tokens)]
        room[:] = np.maximum(tokens, 0)[: len(room)]
        self._lengths[request] += len(room)
