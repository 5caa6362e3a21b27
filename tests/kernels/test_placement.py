"""Where threads and weights go: planned for made-up machines, and carried out on this one."""

import logging
import mmap
import os
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch

from atom_plugin import topology
from atom_plugin.kernels.cpu import placement
from atom_plugin.kernels.cpu.backend import CpuBackend
from atom_plugin.kernels.cpu.placement import Home, homes_of, ranges_by_node
from atom_plugin.kernels.interface import ExpertWeights, Projection
from atom_plugin.log import logger
from atom_plugin.topology import Node, nodes_of
from tests.kernels.test_ranks import on_ranks
from tests.machines import epyc

ALL = range(384)


@pytest.fixture(scope="module")
def two_sockets(tmp_path_factory):
    return epyc(tmp_path_factory.mktemp("root"), nodes=2)


@pytest.mark.parametrize("count", [1, 2, 8], ids=["NPS0", "NPS1", "NPS4"])
def test_a_whole_machine_has_a_thread_on_each_core(tmp_path, count):
    homes = homes_of(192, nodes_of(ALL, epyc(tmp_path, count)))
    assert homes == [Home(core * count // 192, (core, core + 192)) for core in range(192)]


def test_threads_keep_within_a_cpuset(two_sockets):
    nodes = nodes_of({*range(90, 100), 282}, two_sockets)
    wanted = [Home(0, (90, 282)), *(Home(cpu // 96, (cpu,)) for cpu in range(91, 100))]
    assert homes_of(10, nodes) == wanted


@pytest.mark.parametrize(
    "threads, allowed",
    [(2, range(2)), (16, ALL), (96, ALL), (48, range(96)), (64, range(16))],
    ids=["two cores", "a quota", "two servers", "half a node", "more threads than cores"],
)
def test_threads_that_may_share_their_cores_are_left_to_the_kernel(two_sockets, threads, allowed):
    assert homes_of(threads, nodes_of(allowed, two_sockets)) == []


@pytest.mark.parametrize("threads", [128, 190, 384])
def test_threads_that_outgrow_a_node_are_held_only_to_nodes(two_sockets, threads):
    nodes = nodes_of(ALL, two_sockets)
    wanted = [Home(node.number, node.cpus) for node in nodes for _ in range(threads // 2)]
    assert homes_of(threads, nodes) == wanted


def test_a_node_holds_the_pages_that_its_threads_read():
    page, homes = mmap.PAGESIZE, [Home(3, ())] * 6 + [Home(1, ())] * 2
    assert ranges_by_node(page + 64, 80 * page, homes) == [
        (3, range(2 * page, 62 * page)),
        (1, range(62 * page, 82 * page)),
    ]


def backend_on(monkeypatch, nodes):
    """For a process of its own, since its threads stay pinned."""
    monkeypatch.setattr(topology, "nodes_of", lambda _: nodes)
    monkeypatch.setattr(placement, "_FEWEST_PINNED_CORES", 2)
    monkeypatch.setenv("OMP_NUM_THREADS", str(sum(len(node.cores) for node in nodes)))
    return CpuBackend()


def test_workers_are_pinned_and_the_caller_is_not(monkeypatch):
    allowed = sorted(os.sched_getaffinity(0))

    def masks(_):
        cores = [(allowed[0],), (allowed[-1],), (allowed[0],)]
        backend = backend_on(monkeypatch, [Node(0, cores)])
        os.sched_setaffinity(0, allowed[-1:])  # so that it has to be moved
        os.sched_setaffinity(0, allowed)
        backend.copy(torch.empty(64, 8), torch.ones(64, 8))
        threads = (psutil.Process(each.id) for each in psutil.Process().threads())
        workers = [each.cpu_affinity() for each in threads if each.name() == "atom-kernels"]
        return sorted(os.sched_getaffinity(0)), sorted(workers)

    assert on_ranks(1, masks) == [(allowed, [allowed[:1], allowed[-1:]])]


def load_on_two_nodes(monkeypatch, second):
    """Returns the log, the memory policies in use, and whether the products are right."""
    (node, *_), lines = nodes_of(os.sched_getaffinity(0)), []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    cores = node.cores[:1]
    backend = backend_on(monkeypatch, [Node(node.number, cores), Node(second, cores)])
    weight, out = torch.ones(256, 256), torch.empty(1, 256)
    ops = [backend.experts(ExpertWeights(*[Projection(weight[None])] * 3))]
    ops += [backend.linear(Projection(weight)) for _ in range(2)]
    ops[-1](out, weight[:1])
    maps = Path("/proc/self/numa_maps").read_text().splitlines()
    policies = Counter(line.split()[1].partition(":")[0] for line in maps)
    return lines, policies, bool((out == 256).all())


def test_weights_are_placed_until_the_kernel_refuses_and_then_it_is_said_once(monkeypatch):
    """This machine has no such second node. A sandbox refuses even the first."""
    ((lines, policies, is_right),) = on_ranks(1, lambda _: load_on_two_nodes(monkeypatch, 999))
    (line,) = lines
    assert is_right and "weights are not placed" in line
    wanted = (1, 1) if "Invalid argument" in line else (0, 0)
    assert (policies["interleave"], policies["prefer"]) == wanted
