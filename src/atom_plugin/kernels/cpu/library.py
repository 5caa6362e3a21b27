"""Loads the native library, and runs calls on one of its instruction sets."""

import ctypes
import functools
import importlib.util
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from atom_plugin.errors import AtomError
from atom_plugin.kernels.cpu import abi
from atom_plugin.settings import ISAS


class Library:
    def __init__(self, isa: str | None, threads: int, path: str | None = None) -> None:
        native = ctypes.CDLL(path or _installed_path())
        abi.check_sizes(native)
        native.atom_tier.restype = ctypes.c_void_p
        tiers = {name: tier for name in ISAS if (tier := native.atom_tier(name.encode()))}
        if isa is not None and isa not in tiers:
            raise AtomError(f"ATOM_ISA={isa}, but this CPU has only: {', '.join(tiers)}")
        self.isa = isa or next(iter(tiers))
        self.threads = threads
        self._tier = tiers[self.isa]
        self._run = native.atom_run
        self._run.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64]
        self._run.restype = ctypes.c_char_p
        self._recording: list[ctypes.Structure | Callable[[], object]] | None = None

    def call(self, arguments: ctypes.Structure) -> None:
        """Run the op that takes these arguments, or note it down while recording."""
        if self._recording is None:
            self._execute(ctypes.byref(_call(arguments)), 1)
        else:
            self._recording.append(arguments)

    def between_ops(self, call: Callable[[], object]) -> None:
        if self._recording is None:
            call()
        else:
            self._recording.append(call)

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        recorded = self._recording = []
        try:
            step()
        finally:
            self._recording = None
        return _Tape(self, recorded, step)

    def _execute(self, calls: object, count: int) -> None:
        if error := self._run(self._tier, self.threads, calls, count):
            raise ValueError(error.decode())


class _Tape:
    """A step's calls. Replaying it comes back to Python only for what lies between ops."""

    def __init__(self, library: Library, recorded: Sequence[Any], step: object) -> None:
        self._parts: list[Callable[[], None]] = []
        for in_python, run in itertools.groupby(recorded, callable):
            if in_python:
                self._parts += run
            else:
                calls = list(map(_call, run))
                array = (abi.Call * len(calls))(*calls)
                self._parts.append(functools.partial(library._execute, array, len(calls)))
        self._pointed_to = recorded, step

    def __call__(self) -> None:
        for part in self._parts:
            part()


def _call(arguments: ctypes.Structure) -> abi.Call:
    return abi.Call(op=abi.OPS[type(arguments)], arguments=ctypes.addressof(arguments))


def _installed_path() -> str:
    spec = importlib.util.find_spec(f"{__package__}._native")
    if spec is None or spec.origin is None:
        raise AtomError(f"the native kernels are missing from {__file__}'s folder: reinstall")
    return spec.origin
