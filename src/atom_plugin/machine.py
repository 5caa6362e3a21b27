"""The cores and memory that this process may really use."""

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from atom_plugin.topology import ROOT, count_cores, nodes_of


def usable_cores(root: Path = ROOT) -> int:
    """The affinity mask's physical cores, up to the CPU quota. OMP_NUM_THREADS overrides both."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdigit() and int(asked) > 0:
        return int(asked)
    cores = count_cores(os.sched_getaffinity(0), root)
    for group in _cgroups(root, "cpu"):
        quota = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if quota and quota[0].isdigit():
            # Rounded down: threads that outrun the quota are all throttled together.
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def keep_to_share(rank: int, ranks: int, root: Path = ROOT) -> None:
    """Confine this thread, and those it starts, to one rank's cores. Its memory will follow."""
    if ranks > 1:
        allowed = os.sched_getaffinity(0)
        cpus = cores_of_rank(rank, ranks, allowed, root)
        threads, usable = count_cores(cpus, root), usable_cores(root)
        if usable < count_cores(allowed, root):  # a quota covers all the ranks
            threads = min(threads, max(usable // ranks, 1))
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
        os.sched_setaffinity(0, cpus)


def demote_threads(name: str) -> None:
    """This process's threads of that name then run only on a core that nothing else wants."""
    for thread in Path("/proc/self/task").iterdir():
        if _words(thread / "comm") == [name]:
            with contextlib.suppress(OSError):  # it has ended, or a sandbox forbids this
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))


def cores_of_rank(rank: int, ranks: int, allowed: set[int], root: Path = ROOT) -> list[int]:
    """The CPUs of whole NUMA nodes, or else of an equal part of one node's cores."""
    nodes = nodes_of(allowed, root)
    first, end = (len(nodes) * each // ranks for each in (rank, rank + 1))
    if ranks <= len(nodes):
        return sorted(cpu for node in nodes[first:end] for cpu in node.cpus)
    sharing = [each for each in range(ranks) if len(nodes) * each // ranks == first]
    parts = nodes[first].cores
    if len(parts) < len(sharing):
        parts = [(cpu,) for cpu in nodes[first].cpus]
    low, high = (len(parts) * (sharing.index(rank) + i) // len(sharing) for i in (0, 1))
    return [cpu for part in parts[low : max(high, low + 1)] for cpu in part]


def free_memory(root: Path = ROOT) -> int:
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
