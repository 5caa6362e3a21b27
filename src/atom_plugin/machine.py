"""The cores and memory that this process may really use."""

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """The affinity mask, cut down to the container's CPU quota. OMP_NUM_THREADS overrides both."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdigit() and int(asked) > 0:
        return int(asked)
    cores = len(os.sched_getaffinity(0))
    for group in _cgroups(root, "cpu"):
        quota = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if quota and quota[0].isdigit():
            # Rounded down: threads that outrun the quota are all throttled together.
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def keep_to_share(rank: int, ranks: int) -> None:
    """Confine this thread, and those it starts, to one rank's cores. Its memory will follow."""
    if ranks > 1:
        cores = cores_of_rank(rank, ranks, os.sched_getaffinity(0))
        threads = min(len(cores), max(usable_cores() // ranks, 1))  # a quota covers all the ranks
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
        os.sched_setaffinity(0, cores)


def demote_threads(name: str) -> None:
    """This process's threads of that name then run only on a core that nothing else wants."""
    for thread in Path("/proc/self/task").iterdir():
        if _words(thread / "comm") == [name]:
            with contextlib.suppress(OSError):  # it has ended, or a sandbox forbids this
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))


def cores_of_rank(rank: int, ranks: int, allowed: set[int], root: Path = _ROOT) -> list[int]:
    """Whole NUMA nodes, or else an equal part of one, with a core's hardware threads together."""
    system = root / "sys/devices/system"
    listed = (_cpu_list(node / "cpulist") & allowed for node in system.glob("node/node[0-9]*"))
    nodes = sorted(filter(None, listed), key=min) or [allowed]
    first, end = (len(nodes) * each // ranks for each in (rank, rank + 1))
    if ranks <= len(nodes):
        return sorted(set().union(*nodes[first:end]))

    def physical(cpu: int) -> tuple[int, int]:
        siblings = _cpu_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
        return min(siblings, default=cpu), cpu

    cores = sorted(nodes[first], key=physical)
    sharing = [each for each in range(ranks) if len(nodes) * each // ranks == first]
    low, high = (len(cores) * (sharing.index(rank) + i) // len(sharing) for i in (0, 1))
    return cores[low : max(high, low + 1)]


def _cpu_list(path: Path) -> set[int]:
    spans = (part.split("-") for word in _words(path) for part in word.split(","))
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that can be taken without swapping or meeting a container's limit."""
    free = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            free = min(free, int(limit[0]) - int(used[0]) + _page_cache(group))
    return max(free, 0)


def release_freed_memory() -> None:
    """glibc keeps what has been freed, wherever a block that is still in use lies above it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _page_cache(group: Path) -> int:
    """A cgroup is charged for the checkpoint that it has just read, but can give that back."""
    words = _words(group / "memory.stat")
    stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
    return sum(stat.get(f"total_{k}", stat.get(k, 0)) for k in ("active_file", "inactive_file"))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may hold the limit (v1 or v2)."""
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(path.lstrip("/"))
            yield from (mount / part for part in (relative, *relative.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
