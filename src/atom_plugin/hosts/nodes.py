"""Ends a node's processes once another node of its replica has gone, frozen or been cut off.

Left alone they would wait for ever, and hold their memory. Each node counts up a key in the store
that the host's ranks meet through, and reads the others' keys.
"""

import contextlib
import datetime
import socket
import threading
import time
from collections.abc import Sequence

import psutil
import torch.distributed

from atom_plugin.log import logger
from atom_plugin.scheduling.liveness import (
    LINGER_SECONDS,
    POLL_SECONDS,
    exit_with_descendants,
    kill_all,
)
from atom_plugin.settings import Settings

_TO_CONNECT = datetime.timedelta(days=1)  # The host has a limit of its own for start-up.
_TO_ANSWER = 5  # seconds


class NodeWatch:
    """For the process that has started this node's ranks. `nodes` has the store's own first."""

    def __init__(self, host: str, port: int, node: int, nodes: Sequence[int], exits: bool) -> None:
        """Unless it `exits`, the process lives on to tell its clients."""
        self._address, self._node, self._nodes, self._exits = (host, port), node, nodes, exits
        self._timeout = Settings.from_env().stall_timeout
        self._deadlines: dict[int, float] = {}  # of the nodes that have been heard

    def start(self) -> None:
        """A call to a store that does not answer never returns, so a second thread judges."""
        for job in (self._listen, self._judge):
            threading.Thread(target=job, name="atom-node-watch", daemon=True).start()

    def _listen(self) -> None:
        counts = {node: 0 for node in self._nodes if node != self._node}
        _wait_for_listener(self._address)
        try:
            store = torch.distributed.TCPStore(
                *self._address, timeout=_TO_CONNECT, wait_for_workers=False
            )
            while True:
                store.add(_key(self._node), 1)
                for node in counts:
                    if (count := store.add(_key(node), 0)) != counts[node]:
                        counts[node] = count
                        self._deadlines[node] = time.monotonic() + self._timeout
                time.sleep(POLL_SECONDS)
        except torch.distributed.DistError:
            # The first node has closed it. If it was told to stop, this one is stopping too.
            if self._node != self._nodes[0]:
                self._deadlines[self._nodes[0]] = time.monotonic() + LINGER_SECONDS

    def _judge(self) -> None:
        while not (lost := self._overdue()):
            time.sleep(POLL_SECONDS)
        logger.error("atom: node %d has ended or is silent (ATOM_STALL_TIMEOUT)", lost[0])
        if self._exits:
            exit_with_descendants()
        kill_all(psutil.Process().children(recursive=True))

    def _overdue(self) -> list[int]:
        now = time.monotonic()
        return [node for node, deadline in self._deadlines.copy().items() if deadline < now]


def _wait_for_listener(address: tuple[str, int]) -> None:
    """torch's own pauses between tries grow to a minute, in which the ranks serve unwatched."""
    while True:
        with contextlib.suppress(OSError), socket.create_connection(address, _TO_ANSWER):
            return
        time.sleep(POLL_SECONDS)


def _key(node: int) -> str:
    return f"atom/node/{node}"
