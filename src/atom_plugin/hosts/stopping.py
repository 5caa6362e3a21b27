"""Ends start-up with a refusal's cause and fix, and no traceback, whichever process finds it.

A host's server learns only that an engine has gone. So an engine writes its refusal to a file in
the server's memory, and the server prints it as its last words.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType

from atom_plugin.errors import AtomError

_PATH = "_ATOM_REFUSAL_FILE"
_SECONDS_TO_EXIT = 5


@functools.cache
def install() -> None:
    """Call it in the server before it starts an engine."""
    if multiprocessing.parent_process() is None:
        os.environ[_PATH] = f"/proc/{os.getpid()}/fd/{os.memfd_create('atom-refusal')}"
    stock_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if refusal := _refusal_behind(error):
            print(refusal, file=sys.stderr)
        else:
            stock_hook(kind, error, trace)

    sys.excepthook = hook


@contextlib.contextmanager
def exit_on_refusal() -> Iterator[None]:
    """For an engine's start-up. A host logs a traceback for any Exception, but not for an exit."""
    try:
        yield
    except Exception as error:
        refusal = _refusal_behind(error)
        if not refusal or multiprocessing.parent_process() is None:
            raise
        if refusal != _recorded():  # Several ranks may find the same fault.
            print(f"\n{refusal}", file=sys.stderr)  # clear of the progress bar
            with contextlib.suppress(KeyError, OSError):
                Path(os.environ[_PATH]).write_text(refusal)
        threading.Thread(target=_bound_the_exit).start()
        raise SystemExit(1) from None


def _bound_the_exit() -> None:
    """A half-built engine may hang in its clean-up, and the server would wait for it for ever.

    SGLang's does, whenever its ZeroMQ context is collected before its sockets.
    """
    threading.main_thread().join()
    signal.alarm(_SECONDS_TO_EXIT)


def forget_refusal() -> None:
    """A program may catch one engine's failure, and start another."""
    with contextlib.suppress(KeyError, OSError):
        Path(os.environ[_PATH]).write_text("")


def _refusal_behind(error: BaseException | None) -> str:
    while error is not None:
        if isinstance(error, AtomError):
            return str(error)
        error = error.__cause__
    return _recorded()


def _recorded() -> str:
    with contextlib.suppress(KeyError, OSError):
        return Path(os.environ[_PATH]).read_text()
    return ""
