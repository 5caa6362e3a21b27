"""An engine that has refused to start ends, whatever it has half built."""

import atexit
import multiprocessing
import threading

import pytest

from atom_plugin.errors import AtomError
from atom_plugin.hosts import stopping

OBSTACLES = {
    "none": lambda wait: None,
    "a thread": lambda wait: threading.Thread(target=wait).start(),
    "a clean-up": atexit.register,
}


def engine(obstacle):
    stopping._SECONDS_TO_EXIT = 1
    OBSTACLES[obstacle](threading.Event().wait)
    with stopping.exit_on_refusal():
        raise AtomError("no such layer")


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_it_ends_and_says_why(monkeypatch, capfd, obstacle):
    monkeypatch.delenv(stopping._PATH, raising=False)
    process = multiprocessing.get_context("spawn").Process(target=engine, args=[obstacle])
    process.start()
    process.join(60)
    status = process.exitcode
    process.kill()
    assert status not in (None, 0)
    assert capfd.readouterr().err.strip() == "atom: no such layer"
