"""Collectives through shared memory, between real processes."""

import gc
import multiprocessing
import os
import pickle
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch

from atom_plugin.contract import TensorParallelGroup
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.kernels.cpu.ranks import SharedMemoryGroup
from atom_plugin.kernels.interface import Unsupported
from tests.kernels.backends import CPU_TIERS, cpu_backend
from tests.models.families import save
from tests.runner import Runner

FORK = multiprocessing.get_context("fork")
PATIENCE = 120  # seconds: only there to end a hang
SMALL = 100 << 10  # bytes for each rank, so that a few rows take several rounds


class QueueRanks(TensorParallelGroup):
    """The slow group that the ranks have to begin with. It sums as we do over gloo."""

    def __init__(self, rank, queues):
        self.rank, self.size, self._queues = rank, len(queues), queues

    def all_reduce(self, x):
        first, *rest = self._exchange(x)
        return x.copy_(sum(rest, start=first.float()))

    def all_gather(self, x):
        return torch.cat(self._exchange(x), dim=1)

    def _exchange(self, x):
        for queue in self._queues[self.rank]:
            queue.put((x.dtype, x.shape, x.contiguous().view(torch.uint8).numpy().tobytes()))
        parts = (row[self.rank].get(timeout=PATIENCE) for row in self._queues)
        return [
            torch.frombuffer(bytearray(data), dtype=dtype).view(shape)
            for dtype, shape, data in parts
        ]


def on_ranks(size, run):
    """What `run(group)` returns or raises in each of `size` processes. None if it was killed."""
    queues = [[FORK.Queue() for _ in range(size)] for _ in range(size)]
    pipes = [FORK.Pipe() for _ in range(size)]

    def main(rank):
        torch.set_num_threads(1)
        try:
            result = run(QueueRanks(rank, queues))
        except Exception as error:
            result = error
        pipes[rank][1].send_bytes(pickle.dumps(result))

    processes = [FORK.Process(target=main, args=(rank,)) for rank in range(size)]
    try:
        for process in processes:
            process.start()
        results = []
        for process, (pipe, _) in zip(processes, pipes, strict=True):
            assert multiprocessing.connection.wait([pipe, process.sentinel], PATIENCE)
            results.append(pickle.loads(pipe.recv_bytes()) if pipe.poll() else None)
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()


def shared(group, backend=None, timeout=PATIENCE, **options):
    return SharedMemoryGroup(
        (backend or cpu_backend("portable")).library, group, timeout, **options
    )


def part_of(rank, rows, width, dtype):
    """Of such different sizes that another order of adding would show."""
    generator = torch.Generator().manual_seed(rank)
    values, exponents = torch.randn(2, rows, width, generator=generator)
    return (values * (2 * exponents).exp2()).to(dtype)


@pytest.mark.parametrize("size", [2, 3, 4, pytest.param(12, marks=pytest.mark.slow)])
def test_a_sum_is_in_fp32_and_in_rank_order(size):
    backends = list(map(cpu_backend, CPU_TIERS))

    def wrong_sums(group):
        wrong = []
        for backend in backends:
            backend.library.threads = 1 + group.rank % 3
            ranks = shared(group, backend, bytes_each=SMALL)
            for dtype in (torch.float32, torch.bfloat16, torch.float16):
                first, *rest = parts = [part_of(rank, 150, 577, dtype) for rank in range(size)]
                wanted = sum(rest, start=first.float()).to(dtype)
                for rows in (0, 1, 7, 33, 150):
                    if not torch.equal(
                        ranks.all_reduce(parts[group.rank][:rows].clone()), wanted[:rows]
                    ):
                        wrong.append((backend.isa, dtype, rows))
        return wrong

    assert on_ranks(size, wrong_sums) == [[]] * size


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_gather_puts_the_ranks_side_by_side(dtype):
    parts = [part_of(rank, 9, 5001, dtype) for rank in range(3)]
    wanted = torch.cat(parts, dim=1)

    def gather(group):
        ranks, own = shared(group, bytes_each=SMALL), parts[group.rank]
        wider = torch.full((9, 15_010), 7, dtype=dtype)
        ranks.all_gather_into(wider[:, :15_001], own)
        return ranks.all_gather(own), ranks.all_gather(own[:, :1]), wider

    for whole, columns, wider in on_ranks(3, gather):
        assert torch.equal(whole, wanted) and torch.equal(columns, wanted[:, ::5001])
        assert torch.equal(wider[:, :15_001], wanted[:, :15_001]) and (wider[:, 15_001:] == 7).all()


@pytest.mark.parametrize(
    "family", ["minimax_m2", pytest.param("glm_moe_dsa", marks=pytest.mark.slow)]
)
def test_a_step_is_one_replay_with_the_bits_of_the_slow_group(tmp_path, family):
    save(tmp_path, family)
    tokens = list(range(10, 150))

    def both(group):
        slow = Runner(tmp_path, CpuBackend(), torch.bfloat16, ranks=group).logits(tokens, 130)
        backend = CpuBackend()
        backend.library.between_ops = None  # so that any Python between ops fails
        fast = Runner(tmp_path, backend, torch.bfloat16, ranks=shared(group, backend))
        return slow, fast.logits(tokens, 130), fast.logits(tokens, 9)

    first, second = on_ranks(2, both)
    assert all(torch.equal(first[0], each) for each in (*first, *second))


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_fails_the_others(victim):
    def run(group):
        ranks = shared(group)
        ranks.all_reduce(torch.ones(4))
        if group.rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        ranks.all_reduce(torch.ones(4))

    results = on_ranks(3, run)
    assert results.pop(victim) is None
    assert list(map(str, results)) == ["another rank's process has ended"] * 2


def test_a_frozen_rank_is_waited_for_asleep_until_the_timeout():
    def run(group):
        ranks = shared(group, timeout=0.5)
        if group.rank == 1:
            group.all_gather(torch.ones(1, 1))  # It stays away until the other has given up.
            return None
        before = psutil.Process().num_ctx_switches().voluntary
        with pytest.raises(ValueError, match="timed out waiting for another rank"):
            ranks.all_reduce(torch.ones(4))
        sleeps = psutil.Process().num_ctx_switches().voluntary - before
        group.all_gather(torch.ones(1, 1))
        return sleeps

    assert on_ranks(2, run)[0] >= 5


def test_a_late_rank_is_waited_for():
    def run(group):
        ranks = shared(group)
        time.sleep(0.25 * group.rank)
        return ranks.all_reduce(torch.ones(1)).item()

    assert on_ranks(2, run) == [2, 2]


def test_ranks_that_are_out_of_step_fail():
    results = on_ranks(2, lambda group: shared(group).all_reduce(torch.ones(4 + group.rank)))
    assert all("out of step" in str(each) for each in results)


def test_all_ranks_refuse_if_one_is_on_another_machine(monkeypatch):
    """There, rank 0's process id and file number name something else, or nothing."""
    readlink = os.readlink

    def run(group):
        if group.rank == 2:
            monkeypatch.setattr(os, "readlink", lambda _: readlink("/proc/self/exe"))
        shared(group)

    results = on_ranks(3, run)
    assert all(isinstance(each, Unsupported) and "rank 2 cannot" in str(each) for each in results)
    assert "another machine" in str(results[2])


def test_the_memory_has_no_name_and_ends_with_the_group():
    def traces():
        files = [os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()]
        mapped = [each.path for each in psutil.Process().memory_maps()]
        return {each.removesuffix(" (deleted)") for each in files + mapped if "atom-ranks" in each}

    ranks = shared(TensorParallelGroup())
    (name,) = traces()
    assert name.startswith("/memfd:")
    del ranks
    gc.collect()
    assert not traces()
