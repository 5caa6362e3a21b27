import os
from types import SimpleNamespace

import pytest

from atom_plugin import machine
from atom_plugin.hosts import report, tensor_parallel
from atom_plugin.topology import Node, nodes_of
from tests.machines import epyc, fake_root

MIB = 2**20


V2 = {"proc/self/cgroup": "0::/pod/box\n"}
V1 = {"proc/self/cgroup": "4:cpu,cpuacct:/box\n3:memory:/box\n"}


@pytest.mark.parametrize(
    "files, cores",
    [
        ({}, 16),
        (V2 | {"sys/fs/cgroup/pod/box/cpu.max": "max 100000"}, 16),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "350000 100000"}, 3),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            V1
            | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": 4, "sys/fs/cgroup/cpu/cpu.cfs_period_us": 1},
            4,
        ),
        (
            V1
            | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1, "sys/fs/cgroup/cpu/cpu.cfs_period_us": 1},
            16,
        ),
    ],
)
def test_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert machine.usable_cores(fake_root(tmp_path, files)) == cores
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert machine.usable_cores(tmp_path) == 7


@pytest.mark.parametrize(
    "version, group, limit, used",
    [
        (V2, "sys/fs/cgroup/pod", "memory.max", "memory.current"),
        (V1, "sys/fs/cgroup/memory/box", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ],
)
def test_a_containers_page_cache_counts_as_free(tmp_path, version, group, limit, used):
    assert machine.free_memory(tmp_path) > 100 * MIB
    files = {limit: 100 * MIB, used: 70 * MIB, "memory.stat": f"anon 1\ninactive_file {20 * MIB}\n"}
    root = fake_root(tmp_path, version | {f"{group}/{name}": text for name, text in files.items()})
    assert machine.free_memory(root) == 50 * MIB


@pytest.mark.parametrize(
    "ranks, wanted",
    [
        (1, [[0, 1, 2, 3, 4, 5, 6, 7]]),
        (2, [[0, 1, 4, 5], [2, 3, 6, 7]]),
        (3, [[0, 4], [1, 5], [2, 6, 3, 7]]),
        (4, [[0, 4], [1, 5], [2, 6], [3, 7]]),
        (16, [[cpu] for cpu in (0, 4, 1, 5, 2, 6, 3, 7) for _ in range(2)]),
    ],
)
def test_ranks_keep_to_their_nodes_and_cores(tmp_path, ranks, wanted):
    lists = {"node/node0/cpulist": "0-1,4-5,8", "node/node1/cpulist": "2-3,6-7"}
    lists |= {"node/node2/cpulist": ""}  # memory only
    lists |= {f"cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)}
    for name, text in lists.items():
        path = tmp_path / "sys/devices/system" / name
        path.parent.mkdir(parents=True)
        path.write_text(f"{text}\n")
    allowed = set(range(8))
    assert [machine.cores_of_rank(i, ranks, allowed, tmp_path) for i in range(ranks)] == wanted


@pytest.fixture(scope="module")
def two_sockets(tmp_path_factory):
    return epyc(tmp_path_factory.mktemp("root"), nodes=2)


@pytest.mark.parametrize(
    "allowed, cores", [(range(384), 192), (range(96), 96), ({0, 1, 192, 193, 300}, 3)]
)
def test_a_cores_hardware_threads_count_once(two_sockets, monkeypatch, allowed, cores):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    assert machine.usable_cores(two_sockets) == cores


def test_without_sysfs_each_cpu_is_a_core_of_one_node(tmp_path):
    assert nodes_of({2, 5}, tmp_path) == [Node(0, [(2,), (5,)])]
    partial = fake_root(tmp_path, {"sys/devices/system/node/node1/cpulist": "2"})
    assert nodes_of({2, 5}, partial) == [Node(0, [(2,), (5,)])]


@pytest.mark.parametrize(
    "nodes, ranks, quota, threads",
    [(2, 2, "max", 96), (8, 8, "max", 24), (8, 2, "max", 96), (2, 12, "max", 16), (2, 2, 20, 10)],
)
def test_the_last_rank_gets_whole_cores(tmp_path, monkeypatch, nodes, ranks, quota, threads):
    root = fake_root(epyc(tmp_path, nodes), V2 | {"sys/fs/cgroup/cpu.max": f"{quota} 1"})
    masks = [set(range(384))]
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: masks[-1])
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: masks.append(set(cpus)))
    machine.keep_to_share(ranks - 1, ranks, root)
    assert masks[-1] == {cpu for cpu in range(384) if cpu % 192 >= 192 - 192 // ranks}
    assert machine.usable_cores(root) == threads


def test_two_ranks_never_share_a_core(two_sockets):
    allowed = {0, 1, 2, 192, 193, 194}
    shares = [machine.cores_of_rank(rank, 2, allowed, two_sockets) for rank in range(2)]
    assert shares == [[0, 192], [1, 193, 2, 194]]


@pytest.mark.parametrize(
    "heads, kv_heads, ranks, threads, nodes, advice",
    [
        (32, 8, 1, 48, 2, 2),
        (32, 8, 1, 192, 8, 8),
        (32, 8, 2, 96, 4, 8),
        (28, 4, 1, 192, 8, 4),
        (9, 3, 1, 48, 2, None),
        (32, 8, 1, 16, 2, None),
        (32, 8, 2, 24, 1, None),
    ],
)
def test_a_rank_for_each_node_is_advised_where_the_heads_allow(
    monkeypatch, heads, kv_heads, ranks, threads, nodes, advice
):
    lines = []
    monkeypatch.setattr(tensor_parallel.logger, "info", lambda line, *x: lines.append(line % x))
    config = SimpleNamespace(num_attention_heads=heads, num_key_value_heads=kv_heads)
    tensor_parallel.advise_on_size(config, ranks, threads, [Node(0, [(0,)] * 24)] * nodes)
    flags = [line.partition("pass ")[2] for line in lines]
    assert flags == ([f"--tensor-parallel-size {advice}"] if advice else [])


@pytest.mark.parametrize(
    "variables, cpus, warns",
    [
        ({"OMP_PROC_BIND": "true"}, {0}, True),
        ({"GOMP_CPU_AFFINITY": "0-95", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}, {0}, True),
        ({"OMP_PROC_BIND": "FALSE"}, {0}, False),
        ({"OMP_PLACES": "sockets"}, set(range(96)), False),
        ({"OMP_PLACES": "{0}", "VLLM_CPU_OMP_THREADS_BIND": "0|1"}, {0}, False),
    ],
)
def test_a_process_that_openmp_has_confined_says_so(monkeypatch, variables, cpus, warns):
    lines = []
    monkeypatch.setattr(report.logger, "warning", lambda line, *x: lines.append(line % x))
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cpus)
    report.warn_if_openmp_confines()
    assert [line.split()[1] for line in lines] == (list(variables)[:1] if warns else [])
