"""Telling a stalled engine from an idle or a slow one, and ending it.

A frozen process cannot report on itself, so the detector runs in the HTTP front end.
"""

import contextlib
import multiprocessing
import os
import threading
import time
from collections.abc import Iterable

import psutil

POLL_SECONDS = 0.5
"""How often the front end looks at the engine."""

LINGER_SECONDS = 3.0
"""How long a front end that has lost its engine answers 503 before it exits."""


class StallDetector:
    """An engine has stalled once it has had work and made no progress for `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._progress: int | None = None
        self._stuck_since: float | None = None

    def stalled(self, now: float, has_work: bool, progress: int) -> bool:
        """Take one observation. `progress` is any number that changes with each step of work."""
        if not has_work:
            self._stuck_since = None
            return False
        if self._stuck_since is None or progress != self._progress:
            self._stuck_since, self._progress = now, progress
        return now - self._stuck_since >= self.timeout


def process_trees(pids: Iterable[int]) -> list[psutil.Process]:
    """These processes and their descendants. List them early: orphans cannot be found later."""
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(pid)
            found += [root, *root.children(recursive=True)]
    return found


def kill_all(processes: Iterable[psutil.Process]) -> None:
    """Send SIGKILL, the one signal that ends a stopped process. psutil checks for reused pids."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def titled(processes: Iterable[psutil.Process], title: str) -> list[psutil.Process]:
    """Those with this in the title that the host has given them."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if title in "".join(process.cmdline()[:1]):
                found.append(process)
    return found


def exit_with_parent() -> None:
    """End this process and its descendants once its parent has gone, even by SIGKILL.

    The kernel's own signal for that follows the parent's thread, which may end much sooner.
    """
    parent = multiprocessing.parent_process()
    if parent is None:
        return

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent.pid)
            while not has_ended(process):
                time.sleep(POLL_SECONDS)
        exit_with_descendants()

    threading.Thread(target=watch, name="atom-parent-watch", daemon=True).start()


def exit_with_descendants() -> None:
    """At once. An orderly shutdown would wait for what has stalled."""
    kill_all(psutil.Process().children(recursive=True))
    os._exit(1)
