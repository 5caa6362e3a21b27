"""Memory on huge pages: weights and KV are streamed, so small pages cost a TLB miss every 4 KiB."""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_ARENA_CHUNK = 256 << 20


def mapped_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory until they are written."""
    size = math.prod(shape) * dtype.itemsize
    pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    skip = -torch.frombuffer(pages, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    raw = torch.frombuffer(pages, dtype=torch.uint8, offset=skip, count=max(size, 1))
    return raw[:size].view(dtype).view(*shape)


class Arena:
    """Lays tensors end to end, so that those smaller than a huge page share one."""

    def __init__(self, place: Callable[[Tensor], None]) -> None:
        """`place` chooses a tensor's NUMA nodes, before it is written."""
        self._place = place
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = mapped_zeros([max(size, _ARENA_CHUNK)], torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        self._place(taken)
        return taken.view(dtype).view(*shape)
