"""Finds the requests whose KV has not come from another server. vLLM would wait for ever."""

import time
from collections.abc import Iterable

from vllm.v1.request import Request, RequestStatus

from atom_plugin.scheduling.liveness import POLL_SECONDS
from atom_plugin.settings import Settings


class RemoteKvWaits:
    def __init__(self) -> None:
        self.timeout = Settings.from_env().stall_timeout
        self._since: dict[Request, float] = {}
        self._looked = 0.0

    def overdue(self, requests: Iterable[Request]) -> list[Request]:
        """Cheap enough for every step."""
        if (now := time.monotonic()) - self._looked < POLL_SECONDS:
            return []
        self._looked = now
        waiting = (each for each in requests if each.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        self._since = {request: self._since.get(request, now) for request in waiting}
        return [request for request, since in self._since.items() if now - since >= self.timeout]
