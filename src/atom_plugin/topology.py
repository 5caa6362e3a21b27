"""Which CPUs are hardware threads of one core, and which cores share a NUMA node."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
Core = tuple[int, ...]  # its CPUs


class Node(NamedTuple):
    number: int
    cores: list[Core]

    @property
    def cpus(self) -> list[int]:
        return [cpu for core in self.cores for cpu in core]


def nodes_of(allowed: Collection[int], root: Path = ROOT) -> list[Node]:
    """The nodes that have any of these CPUs. Without sysfs there is one, with a core a CPU."""
    system = root / "sys/devices/system"
    node_of = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in system.glob("node/node[0-9]*")
        for cpu in _cpu_list(folder / "cpulist")
    }
    if not all(cpu in node_of for cpu in allowed):
        node_of = dict.fromkeys(allowed, 0)
    nodes: dict[int, dict[int, list[int]]] = {}
    for cpu in sorted(allowed):
        siblings = _cpu_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
        cores = nodes.setdefault(node_of[cpu], {})
        cores.setdefault(min(siblings, default=cpu), []).append(cpu)
    return [Node(number, list(map(tuple, cores.values()))) for number, cores in nodes.items()]


def count_cores(allowed: Collection[int], root: Path = ROOT) -> int:
    return sum(len(node.cores) for node in nodes_of(allowed, root))


def _cpu_list(path: Path) -> set[int]:
    try:
        words = path.read_text().split()
    except OSError:
        return set()
    spans = (part.split("-") for word in words for part in word.split(","))
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
