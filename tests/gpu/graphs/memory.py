"""Tensors as a graph holds them: addresses, which keep no memory alive."""

import contextlib
import gc
import weakref
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary
from triton.runtime.interpreter import InterpreterBuilder


class GraphError(AssertionError):
    """On a GPU, this would stop the capture or give wrong numbers."""


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def scramble(tensor):
    """What memory may hold before it is written: NaN, or an index that is far out of range."""
    bytes_of(tensor.untyped_storage()).fill_(0xFF if tensor.is_floating_point() else 0x7F)


@dataclass(frozen=True)
class Allocation:
    """Made inside the capture, and so from the graph's own pool."""

    number: int


@dataclass(frozen=True)
class Borrowed:
    """Made before the capture. Its owner must keep it in place for as long as the graph lives."""

    address: int
    storage: weakref.ref = field(compare=False, repr=False)


@dataclass(frozen=True)
class View:
    memory: Allocation | Borrowed
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    attributes: dict = field(compare=False, repr=False)  # AITER marks a shuffled weight with one

    def tensor(self, pool):
        """`pool` has the storage of each allocation that the replay has made so far."""
        if isinstance(self.memory, Allocation):
            storage = pool[self.memory]
        else:
            storage = self.memory.storage()
            if storage is None or storage.data_ptr() != self.memory.address:
                raise GraphError(f"its {self.dtype}{list(self.shape)} has been freed or moved")
        tensor = torch.empty(0, dtype=self.dtype)
        tensor.set_(storage, self.offset, self.shape, self.strides)
        vars(tensor).update(self.attributes)
        return tensor


class CapturedMemory:
    """Which memory a capture has touched, and where each piece came from."""

    def __init__(self):
        self._known = WeakIdKeyDictionary()
        self._contents = WeakIdKeyDictionary()  # of what is borrowed, as the capture found it
        self._makers = {}

    def knows(self, tensor):
        return tensor.untyped_storage() in self._known

    def allocated(self, tensor, maker):
        allocation = Allocation(len(self._makers))
        self._known[tensor.untyped_storage()] = allocation
        self._makers[allocation] = maker
        return allocation

    def view(self, tensor):
        storage = tensor.untyped_storage()
        if storage not in self._known:
            self._known[storage] = Borrowed(storage.data_ptr(), weakref.ref(storage))
            self._contents[storage] = bytes_of(storage).clone()
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return View(self._known[storage], tensor.dtype, *layout, dict(vars(tensor)))

    def undo_writes(self):
        for storage, contents in self._contents.items():
            if not torch.equal(bytes_of(storage), contents):
                bytes_of(storage).copy_(contents)
        self._contents.clear()

    def makers_of_what_is_kept(self):
        """Of each allocation that something still refers to."""

        def kept():
            return [self._makers[each] for each in self._known.values() if each in self._makers]

        if kept():  # perhaps only by a cycle. Collecting is slow.
            gc.collect()
        return kept()


@contextlib.contextmanager
def confined_to(tensors):
    """An interpreted kernel may touch only these. A wild index would otherwise end the process."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    spans = {(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages}

    def checked(name, mask_at):
        access = getattr(InterpreterBuilder, name)

        def checked_access(builder, *args):
            addresses = args[0].data[args[mask_at].data.astype(bool)]
            if addresses.size:
                lowest, highest = int(addresses.min()), int(addresses.max())
                if not any(start <= lowest and highest < end for start, end in spans):
                    raise GraphError("it reaches outside the tensors that it was given")
            return access(builder, *args)

        return mock.patch.object(InterpreterBuilder, name, checked_access)

    with checked("create_masked_load", mask_at=1), checked("create_masked_store", mask_at=2):
        yield
