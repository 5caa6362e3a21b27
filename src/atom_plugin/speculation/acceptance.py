"""How often each request's drafts have been right of late."""

import numpy as np

from atom_plugin.speculation.drafter import NO_DRAFT

_TRIED, _EXPECTED, _RIGHT = range(3)
# A new request is taken to be like the others, and those at first to be as good as they claim.
_PRIOR = np.array([4.0, 2.8, 2.8])
# Old evidence fades, so that a request whose drafts were stopped is tried again.
_REQUEST_MEMORY, _SHARED_MEMORY = 0.97, 0.99
_SUREST = 0.98


class Acceptance:
    def __init__(self, requests: int) -> None:
        self._counts = np.zeros((requests, len(_PRIOR)))
        self._shared = np.zeros(len(_PRIOR))
        self._guessed: dict[int, list[tuple[int, float]]] = {}

    def forget(self, request: int) -> None:
        self._counts[request] = 0
        self._guessed.pop(request, None)

    def expect(self, request: int, guessed: list[tuple[int, float]]) -> None:
        """Each token with its confidence, even if it is not to be verified."""
        self._guessed[request] = guessed

    def learn(self, request: int, sampled: list[int]) -> None:
        for (token, confidence), truth in zip(
            self._guessed.pop(request, ()), sampled, strict=False
        ):
            if token != NO_DRAFT:
                evidence = 1.0, confidence, float(token == truth)
                self._counts[request] += evidence
                self._shared += evidence

    def fade(self, requests: np.ndarray) -> None:
        self._counts[requests] *= _REQUEST_MEMORY
        self._shared *= _SHARED_MEMORY

    def chance(self, requests: np.ndarray, confidence: np.ndarray) -> np.ndarray:
        """That a guess is right: its confidence, corrected by how such claims have held."""
        counts = self._smoothed(requests)
        return np.minimum(confidence * counts[:, _RIGHT] / counts[:, _EXPECTED], _SUREST)

    def rate(self, requests: np.ndarray) -> np.ndarray:
        """That a guess will be right, before it is made."""
        counts = self._smoothed(requests)
        return counts[:, _RIGHT] / counts[:, _TRIED]

    def _smoothed(self, requests: np.ndarray) -> np.ndarray:
        shared = self._shared + _PRIOR
        return self._counts[requests] + shared * _PRIOR[_TRIED] / shared[_TRIED]
