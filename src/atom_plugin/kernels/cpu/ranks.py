"""Collectives of the ranks on one machine, as ops on memory that they share.

It is a file without a name, so it does not count against /dev/shm, and ends with its last process.
"""

import mmap
import os
import secrets
import weakref

import torch
from torch import Tensor

from atom_plugin.contract import TensorParallelGroup
from atom_plugin.kernels.cpu import abi
from atom_plugin.kernels.cpu.library import Library
from atom_plugin.kernels.interface import QkNorm, Unsupported

BYTES_EACH = 4 << 20  # A collective of over half of this takes several rounds.


class SharedMemoryGroup(TensorParallelGroup):
    """Its collectives are `library`'s ops, so a replay includes them."""

    def __init__(
        self,
        library: Library,
        group: TensorParallelGroup,
        timeout: float,
        bytes_each: int = BYTES_EACH,
    ) -> None:
        """Every rank of `group` must call this. If any cannot join, all raise `Unsupported`.

        A collective fails once a rank has ended, or has kept it waiting for `timeout` seconds.
        """
        self.rank, self.size, self._library = group.rank, group.size, library
        self._ranks = abi.Ranks(
            rank=self.rank, size=self.size, bytes_each=bytes_each, timeout=timeout
        )
        failure, address = None, [0, 0, 0]
        if self.rank == 0:
            try:
                address = self._create()
            except (OSError, ValueError) as error:
                failure = error
        address = group.all_gather(torch.tensor([address]))[0, :3].tolist()
        if self.rank > 0:
            try:
                self._open(*address)
            except (OSError, ValueError) as error:
                failure = error
        failed = group.all_gather(torch.tensor([[int(failure is not None)]]))[0].tolist()
        if any(failed):
            cause = f": {failure}" if failure else ""
            raise Unsupported(f"rank {failed.index(1)} cannot map the ranks' memory{cause}")

    def all_reduce(self, x: Tensor) -> Tensor:
        dtype = abi.DTYPES[abi.supported(x.dtype)]
        self._library.call(
            abi.AllReduce(ranks=self._ranks, dtype=dtype, count=x.numel(), x=abi.dense("x", x))
        )
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return self.all_gather_into(x.new_empty((len(x), self.size * x.shape[1])), x)

    def all_gather_into(self, out: Tensor, x: Tensor) -> Tensor:
        x, (rows, columns) = x.contiguous(), x.shape
        kept = min(out.shape[-1], self.size * columns)
        self._library.call(
            abi.AllGather(
                ranks=self._ranks,
                rows=rows,
                row_bytes=columns * x.itemsize,
                out_row_bytes=kept * x.itemsize,
                x=abi.dense("x", x),
                out=abi.rows("out", out, x.dtype, rows, kept),
            )
        )
        return out

    def qk_norm(self, q_gain: Tensor, k_gain: Tensor, eps: float) -> QkNorm:
        """As `Backend.qk_norm_across_ranks`."""
        dtype, q_gain, k_gain = (
            abi.supported(q_gain.dtype),
            q_gain.contiguous(),
            k_gain.contiguous(),
        )

        def part(name: str, x: Tensor, gain: Tensor, tokens: int) -> abi.NormPart:
            return abi.NormPart(
                width=len(gain),
                weight=abi.pointer("gain", gain, dtype, len(gain)),
                x=abi.rows(name, x, dtype, tokens, len(gain)),
            )

        def normalise(q: Tensor, k: Tensor) -> None:
            self._library.call(
                abi.NormAcrossRanks(
                    ranks=self._ranks,
                    dtype=abi.DTYPES[dtype],
                    tokens=len(q),
                    eps=eps,
                    q=part("q", q, q_gain, len(q)),
                    k=part("k", k, k_gain, len(q)),
                )
            )

        return normalise

    def _create(self) -> list[int]:
        """Returns what `_open` takes."""
        token = secrets.randbits(63)
        file = os.memfd_create(_name(token))
        self._join(file)
        return [os.getpid(), file, token]

    def _open(self, pid: int, file: int, token: int) -> None:
        path = f"/proc/{pid}/fd/{file}"
        # On another machine, or in another container, that path may be anything.
        if _name(token) not in os.readlink(path):
            raise FileNotFoundError("rank 0 is on another machine, or in another container")
        self._join(os.open(path, os.O_RDWR))

    def _join(self, file: int) -> None:
        weakref.finalize(self, os.close, file)
        size = self.size * self._ranks.bytes_each
        os.ftruncate(file, size)
        self._memory = torch.frombuffer(mmap.mmap(file, size), dtype=torch.uint8)
        self._ranks.file, self._ranks.memory = file, self._memory.data_ptr()
        self._library.call(self._ranks)


def _name(token: int) -> str:
    return f"atom-ranks-{token:016x}"
