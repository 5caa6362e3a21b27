"""Keeps LoRA adapters in main memory, and moves them into the model's slots as steps need them."""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from atom_plugin.errors import AtomError
from atom_plugin.layers.lora import NO_SLOT, AdapterSlots, Updates
from atom_plugin.log import logger
from atom_plugin.weights.adapter import Adapter, read_adapter


class AdapterKey(NamedTuple):
    """One version of an adapter, as the host's prefix cache also tells it from others."""

    id: int | str
    name: str
    path: str


def read(key: AdapterKey) -> Adapter:
    try:
        return read_adapter(key.path)
    except AtomError as error:
        raise _blamed(key, error) from error


class AdapterCache:
    """Past `most_kept`, it lets go of the least recently used, and reads it again later."""

    def __init__(self, slots: AdapterSlots, most_kept: int | None = None) -> None:
        self._slots, self._most_kept = slots, most_kept
        self.kept: OrderedDict[AdapterKey, Updates] = OrderedDict()
        self.pinned: set[AdapterKey] = set()
        self._digests: dict[AdapterKey, bytes] = {}
        self._slot_of: OrderedDict[AdapterKey, int] = OrderedDict()
        self._lost: set[AdapterKey] = set()

    def add(self, key: AdapterKey) -> None:
        adapter = read(key)
        try:
            fitted = self._slots.fit(adapter.updates)
            if self._digests.setdefault(key, adapter.digest) != adapter.digest:
                raise AtomError("its files have changed since it was loaded", "load it anew")
        except AtomError as error:
            raise _blamed(key, error) from error
        self.kept[key] = fitted
        spare = [each for each in self.kept if each not in self.pinned and each != key]
        if self._most_kept and len(self.kept) > self._most_kept and spare:
            del self.kept[spare[0]]

    def remove(self, key: AdapterKey) -> None:
        self.kept.pop(key, None)
        self.pinned.discard(key)

    def point(self, keys: Sequence[AdapterKey | None], counts: Sequence[int] | np.ndarray) -> None:
        """Readies a step in which each run of `counts` tokens has that adapter. It never raises."""
        wanted = [key for key in dict.fromkeys(keys) if key]
        for key in wanted:
            if key not in self._slot_of or key in self._lost:
                self._slot_of[key] = slot = self._slot_for(key, wanted)
                self._slots.load(slot, self._fitted(key))
            self._slot_of.move_to_end(key)
            if key in self.kept:
                self.kept.move_to_end(key)
        slots = [self._slot_of[key] if key else NO_SLOT for key in keys]
        self._slots.point(np.repeat(np.array(slots, np.int32), counts))

    def _slot_for(self, key: AdapterKey, wanted: Collection[AdapterKey]) -> int:
        """The hosts schedule no more adapters together than there are slots."""
        if key in self._slot_of or len(self._slot_of) < self._slots.limits.slots:
            return self._slot_of.get(key, len(self._slot_of))
        idle = [each for each in self._slot_of if each not in wanted]
        return self._slot_of.pop(min(idle, key=self.pinned.__contains__))

    def _fitted(self, key: AdapterKey) -> Updates:
        try:
            if key not in self.kept:
                self.add(key)
        except AtomError as error:
            logger.error("%s. Its requests fail", error)
            self._lost.add(key)
            return self._slots.failing()
        self._lost.discard(key)
        return self.kept[key]


def _blamed(key: AdapterKey, error: AtomError) -> AtomError:
    return AtomError(f"adapter {key.name!r} at {key.path!r}: {error.cause}", error.fix)
