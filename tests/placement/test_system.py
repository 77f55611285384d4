"""Memory limits and NUMA nodes, read from made-up /proc and /sys trees."""

import ctypes
import os
import sys
import threading
from pathlib import Path

import pytest

from pymoe import system
from pymoe.kernels import _runtime

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux only")
CPUS = sorted(system.usable_cpus())


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used"),
    [
        ("0::/a/b", "a", "memory.max", "anon"),
        ("0::/a/b", "a/b", "memory.high", "anon"),
        ("4:memory:/a/b", "memory/a", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_limit_of_a_cgroup_above_counts(tmp_path, line, folder, limit, used):
    files = {"proc/meminfo": "MemAvailable: 9000 kB", "proc/self/cgroup": line}
    assert system.available_memory(tree(tmp_path, files)) == 9000 * 1024
    files = {f"sys/fs/cgroup/{folder}/{limit}": 5000, f"sys/fs/cgroup/{folder}/memory.stat": f"{used} 1000"}
    assert system.available_memory(tree(tmp_path, files)) == 4000


def test_nodes_hold_the_usable_cpus(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "usable_cpus", lambda: {0, 1, 5, 9})
    assert system.numa_nodes(tmp_path) == {}
    lists = {
        "online": "0-2,4",
        "node0/cpulist": "0-1,8-9",
        "node1/cpulist": "2-3",
        "node2/cpulist": "",
        "node4/cpulist": 5,
    }
    tree(tmp_path / "sys/devices/system/node", lists)
    assert system.numa_nodes(tmp_path) == {0: {0, 1, 9}, 4: {5}}


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
@pytest.mark.parametrize("nodes", [1, 2])
def test_threads_are_spread_over_several_nodes(monkeypatch, nodes):
    monkeypatch.setattr(system, "numa_nodes", lambda: {node: {CPUS[node]} for node in range(nodes)})
    pool, homes = _runtime.Pool(4, 1), []
    system.spread_threads(pool.handles())
    for handle in pool.handles():
        mask = (ctypes.c_uint64 * 128)()
        assert ctypes.CDLL(None).pthread_getaffinity_np(ctypes.c_ulong(handle), ctypes.sizeof(mask), mask) == 0
        homes.append([cpu for cpu in CPUS if mask[cpu // 64] >> cpu % 64 & 1])
    assert homes == ([CPUS] * 3 if nodes == 1 else [CPUS[:1], CPUS[1:2], CPUS[1:2]])
    assert sorted(os.sched_getaffinity(0)) == CPUS


def policy_of(memory):
    lines = [line.split() for line in Path("/proc/thread-self/numa_maps").read_text().splitlines()]
    return [fields[1] for fields in lines if int(fields[0], 16) <= memory.ctypes.data][-1].split(":")[0]


@pytest.mark.parametrize(("nodes", "policy"), [(1, "default"), (2, "interleave")])
def test_pages_are_interleaved_over_several_nodes(monkeypatch, nodes, policy):
    """The kernel drops nodes that do not exist from the list, and takes the policy all the same."""
    allowed = ctypes.c_int(-1)
    system._policy_call("get_mempolicy", ctypes.byref(allowed), 0, 0, 0, 0)
    if allowed.value != 0:
        pytest.skip("memory policies are not allowed here, or one is set")
    monkeypatch.setattr(system, "numa_nodes", lambda: {node: {node} for node in range(nodes)})
    reserved, other, seen = system.reserve(1 << 16), system.reserve(1 << 16), []
    system.bind(reserved)
    loader = threading.Thread(target=lambda: (system.interleave_own_reads(), seen.append(policy_of(other))))
    loader.start()
    loader.join()
    assert [policy_of(reserved), *seen, policy_of(other)] == [policy, policy, "default"]


def test_threads_are_one_for_each_performance_core(tmp_path, monkeypatch):
    for cpu, siblings in enumerate(["0-1", "0-1", "2-3", "2-3", "4", "5", "6"]):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(siblings)
    tree(tmp_path / "sys/devices", {"cpu_atom/cpus": "4-5", "cpu_lowpower/cpus": "6"})
    monkeypatch.setattr(system, "_mac_number", lambda name: 0)
    for usable, threads in (range(7), 2), ((0, 1, 4), 1), ((4, 5, 6), 2), ((6,), 1):
        monkeypatch.setattr(system, "usable_cpus", lambda usable=usable: set(usable))
        assert system.default_threads(tmp_path) == threads
