"""Where the pool's threads run, and so which NUMA node should hold each part of a matrix."""

import ctypes
import itertools
import mmap
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from atom_plugin.kernels.cpu import abi
from atom_plugin.kernels.cpu.library import Library
from atom_plugin.log import logger
from atom_plugin.topology import Node

# On fewer, the host's other processes are a large part of the load, and a thread must dodge them.
_FEWEST_PINNED_CORES = 8


class Home(NamedTuple):
    """Where one thread runs."""

    node: int
    cpus: Sequence[int]


def homes_of(threads: int, nodes: Sequence[Node]) -> list[Home]:
    """One for each thread, a node's threads together, or none if the kernel is to choose."""
    cores = [(node, core) for node in nodes for core in node.cores]
    if threads == len(cores) >= _FEWEST_PINNED_CORES:
        return [Home(node.number, core) for node, core in cores]
    if len(nodes) == 1 or threads <= max(len(node.cores) for node in nodes):
        return []
    # Others may be using some of the cores, and only the kernel knows which. It chooses in a node.
    spread = (cores[thread * len(cores) // threads][0] for thread in range(threads))
    return [Home(node.number, node.cpus) for node in spread]


def ranges_by_node(address: int, size: int, homes: Sequence[Home]) -> list[tuple[int, range]]:
    """The pages that each node's threads read in a decode, of those that start in this matrix.

    Only a huge page that a cut goes through is lost. Cutting between huge pages instead would
    leave the whole shares of a dozen threads on the wrong node.
    """
    ranges, threads, start = [], 0, _next_page(address)
    for node, its_homes in itertools.groupby(homes, lambda home: home.node):
        threads += len(list(its_homes))
        end = _next_page(address + size * threads // len(homes))
        ranges.append((node, range(start, end)))
        start = end
    return ranges


class Placement:
    """Pins the library's threads, and then places weights for them."""

    def __init__(self, library: Library, nodes: Sequence[Node]) -> None:
        self._library, self._homes = library, homes_of(library.threads, nodes)
        if self._homes:
            self._pin_threads()
        self._nodes = {home.node for home in self._homes}
        self._places = len(self._nodes) > 1

    def near_readers(self, matrix: Tensor) -> None:
        """For memory that is not yet written, of which each thread reads its own part."""
        for node, pages in ranges_by_node(matrix.data_ptr(), matrix.nbytes, self._homes):
            self._place(pages, {node})

    def interleave(self, matrices: Tensor) -> None:
        """For memory that is not yet written, and that any thread reads."""
        start = matrices.data_ptr()
        self._place(range(_next_page(start), _next_page(start + matrices.nbytes)), self._nodes)

    def _pin_threads(self) -> None:
        cpus = (abi.IdSet * len(self._homes))(*(abi.id_set(home.cpus) for home in self._homes))
        try:
            self._library.call(abi.PinThreads(threads=len(cpus), cpus=ctypes.addressof(cpus)))
        except ValueError as error:
            logger.info("atom: threads are not pinned, nor weights placed for them: %s", error)
            self._homes = []

    def _place(self, pages: range, nodes: set[int]) -> None:
        if not (self._places and pages):
            return
        call = abi.PlaceMemory(
            memory=pages.start,
            bytes=len(pages),
            interleaves=len(nodes) > 1,
            nodes=abi.id_set(nodes),
        )
        try:
            self._library.call(call)
        except ValueError as error:
            self._places = False
            logger.info(
                "atom: weights are not placed on the NUMA nodes that read them: %s."
                " A container may need --cap-add SYS_NICE",
                error,
            )


def _next_page(address: int) -> int:
    return address + -address % mmap.PAGESIZE
