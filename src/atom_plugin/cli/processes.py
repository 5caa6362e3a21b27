"""Runs functions in processes that have imported a host, and that are thrown away afterwards."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

Run = Callable[..., Any]
"""`run(function, *args)` returns or raises what the function does. All of it must pickle."""


@contextlib.contextmanager
def forks_of(imports: Callable[[], None]) -> Iterator[Run]:
    """Importing a host is the cost, so one process runs `imports`, and each call gets its fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as parent:
        parent.submit(imports).result()
        yield lambda *call: parent.submit(_in_fork, *call).result()


@contextlib.contextmanager
def new_processes(imports: Callable[[], None]) -> Iterator[Run]:
    """Each call runs `imports` afresh. A GPU's runtime does not survive a fork."""

    def run(*call: Any) -> Any:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(imports).result()
            return process.submit(*call).result()

    yield run


def _in_fork(*call: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(*call).result()
