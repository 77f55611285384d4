"""What pymoe asks of the operating system. Everything particular to Linux is here, and is optional elsewhere."""

import ctypes
import errno
import fcntl
import mmap
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

_LINUX = sys.platform == "linux"
_MADV_DONTNEED, _MADV_HUGEPAGE, _MADV_POPULATE_READ = 4, 14, 22
_HUGE_PAGE = 2 << 20
_MPOL_DEFAULT, _MPOL_PREFERRED, _MPOL_INTERLEAVE = 0, 1, 3
_MOST_NODES, _MOST_CPUS = 1024, 8192
# The C library wraps none of these calls, and each architecture numbers them in its own way.
_POLICY_CALLS = {
    "x86_64": {"mbind": 237, "set_mempolicy": 238, "get_mempolicy": 239},
    "aarch64": {"mbind": 235, "get_mempolicy": 236, "set_mempolicy": 237},
}


def usable_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def cpu_limit(root: Path = Path("/")) -> int:
    """How many threads can run at once: the least of the affinity mask and the cgroup quotas, rounded down."""
    limit = len(usable_cpus())
    for folder in _cgroup_folders("cpu", root):
        fields = _read(folder / "cpu.max").split() or [
            _read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if len(fields) == 2 and all(field.isdigit() and int(field) for field in fields):
            limit = min(limit, int(fields[0]) // int(fields[1]))
    return max(limit, 1)


def default_threads(root: Path = Path("/")) -> int:
    """One for each physical core that the process may use: a core's second thread adds no bandwidth.

    Efficiency and low-power cores are left out, unless the process has no faster ones.
    """
    topology = root / "sys/devices/system/cpu"
    efficient, low_power = (_listed(root / f"sys/devices/cpu_{kind}/cpus") for kind in ("atom", "lowpower"))
    cpus = usable_cpus() - efficient - low_power or usable_cpus() - low_power or usable_cpus()
    cores = {_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    return min(_mac_number("hw.perflevel0.physicalcpu") or len(cores), cpu_limit(root))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that the process could fill without swapping, cgroup limits included."""
    available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if percent := _mac_number("kern.memorystatus_level"):  # what `memory_pressure` calls free
        available = available * percent // 100
    if kilobytes := _field(root / "proc/meminfo", "MemAvailable:"):
        available = kilobytes * 1024
    for folder in _cgroup_folders("memory", root):
        # Past memory.high a process is not killed, but throttled while its pages are reclaimed.
        limits = [_read(folder / f"memory.{name}") for name in ("max", "high", "limit_in_bytes")]
        for limit in map(int, filter(str.isdigit, limits)):
            used = _field(folder / "memory.stat", "anon") or _field(folder / "memory.stat", "total_rss")
            available = min(available, max(limit - used, 0))
    return available


def cpu_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return os.uname().machine


def reserve(size: int, huge: bool = True) -> np.ndarray:
    """Zeroed bytes that take memory only where they are touched, and return to the system with the last view."""
    huge = huge and _LINUX and size >= _HUGE_PAGE
    try:
        region = mmap.mmap(-1, max(size, 1) + huge * _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot reserve {size:,} bytes") from None
    whole = np.frombuffer(region, np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE if huge else 0
    if huge:
        _advise(whole[start : start + size], _MADV_HUGEPAGE)
    return whole[start : start + size]


def prefer_huge_pages(mapped: np.ndarray) -> None:
    _advise(mapped, _MADV_HUGEPAGE)


def prefault(mapped: np.ndarray) -> None:
    """Read mapped bytes in and enter them in the page tables: a prefetch of a page that is not there does nothing."""
    _advise(mapped, _MADV_POPULATE_READ)


def let_go(mapped: np.ndarray) -> None:
    """Take rows [rows, row bytes] of a file's map out of this process's memory. They come back if they are read.

    It must never be given other memory, which it would zero.
    """
    if len(mapped) and not mapped.flags.writeable:
        _advise(mapped, _MADV_DONTNEED, (len(mapped) - 1) * mapped.strides[0] + mapped.shape[1])


def open_uncached(path: Path) -> int:
    """A descriptor whose reads pass by the page cache, where the file system allows. They must be of whole pages."""
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return os.open(path, os.O_RDONLY)
    if hasattr(fcntl, "F_NOCACHE"):
        fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
    return descriptor


def numa_nodes(root: Path = Path("/")) -> dict[int, set[int]]:
    """By NUMA node, the CPUs that the process may use. Nodes that have none of them are left out."""
    folder, usable = root / "sys/devices/system/node", usable_cpus()
    nodes = {node: _listed(folder / f"node{node}/cpulist") & usable for node in sorted(_listed(folder / "online"))}
    return {node: cpus for node, cpus in nodes.items() if cpus}


def home_nodes(threads: int) -> list[int]:
    """The NUMA nodes among which that many threads, and the rows of packed matrices, are divided evenly.

    There are none on a machine of one node, or if an even division would leave a node idle or crowd it.
    """
    nodes = numa_nodes()
    sizes = [len(cpus) for cpus in nodes.values()]
    is_even = len(set(sizes)) == 1 or -(-threads // max(len(sizes), 1)) <= min(sizes, default=0)
    return list(nodes) if 1 < len(nodes) <= threads and is_even else []


def spread_threads(handles: Sequence[int]) -> None:
    """Keep each pthread to one node. The calling thread counts as the first, but stays free.

    Of T threads on N `home_nodes`, node n gets those from T * n // N on. Other nodes get them by their CPUs.
    """
    nodes, threads = numa_nodes(), len(handles) + 1
    seats = [cpus for cpus in nodes.values() for _ in cpus]
    homes = [seats[number * len(seats) // threads] for number in range(threads)] if len(nodes) > 1 else []
    if count := len(even := home_nodes(threads)):
        homes = [nodes[even[((number + 1) * count - 1) // threads]] for number in range(threads)]
    for handle, cpus in zip(handles, homes[1:], strict=False):
        mask = _bit_mask(cpus, _MOST_CPUS)
        _libc().pthread_setaffinity_np(ctypes.c_ulong(handle), ctypes.c_size_t(ctypes.sizeof(mask)), mask)


def bind(memory: np.ndarray, node: int | None = None) -> None:
    """Put the pages of reserved memory on a node, while it has room. With none, deal them to all the nodes in turn."""
    if nodes := _nodes_to_interleave():
        policy = (_MPOL_INTERLEAVE, nodes) if node is None else (_MPOL_PREFERRED, _bit_mask([node], _MOST_NODES))
        _policy_call("mbind", memory.ctypes.data, memory.nbytes, *policy, _MOST_NODES + 1, 0)


def interleave_own_reads() -> None:
    """Deal the pages of files that the calling thread brings into memory from now on to the nodes in turn."""
    if nodes := _nodes_to_interleave():
        _policy_call("set_mempolicy", _MPOL_INTERLEAVE, nodes, _MOST_NODES + 1)


def _nodes_to_interleave() -> ctypes.Array | None:
    """None if there is one node, or if the user has chosen a policy, as with numactl."""
    nodes, policy = numa_nodes(), ctypes.c_int(-1)
    if len(nodes) > 1:
        _policy_call("get_mempolicy", ctypes.byref(policy), 0, 0, 0, 0)
    return _bit_mask(nodes, _MOST_NODES) if policy.value == _MPOL_DEFAULT else None


def _policy_call(name: str, *arguments: object) -> None:
    """Like advice, it may be refused."""
    if number := _POLICY_CALLS.get(os.uname().machine, {}).get(name):
        _libc().syscall(*(ctypes.c_ulong(value) if isinstance(value, int) else value for value in (number, *arguments)))


def _bit_mask(bits: Iterable[int], size: int) -> ctypes.Array:
    mask = (ctypes.c_uint64 * (size // 64))()
    for bit in bits:
        mask[bit // 64] |= 1 << bit % 64
    return mask


def _listed(path: Path) -> set[int]:
    """The numbers of a list such as 0-3,8-11."""
    ranges = re.findall(r"([0-9]+)(?:-([0-9]+))?", _read(path))
    return {number for first, last in ranges for number in range(int(first), int(last or first) + 1)}


def _advise(memory: np.ndarray, advice: int, size: int | None = None) -> None:
    """Advice may be refused. Unlike `mmap.madvise`, this lets go of the GIL."""
    if _LINUX:
        start, size = memory.ctypes.data, memory.nbytes if size is None else size
        before = start % mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(start - before), ctypes.c_size_t(size + before), advice)


def _mac_number(name: str) -> int:
    """0 where the system has no such value."""
    value, size = ctypes.c_int(0), ctypes.c_size_t(4)
    if sys.platform == "darwin":
        _libc().sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _cgroup_folders(controller: str, root: Path) -> list[Path]:
    """The process's cgroup and those above it, in either version of the hierarchy."""
    folders = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            folders += [root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents)]
    return folders


def _field(path: Path, name: str) -> int:
    return next((int(line.split()[1]) for line in _read(path).splitlines() if line.split()[:1] == [name]), 0)


def _read(path: Path) -> str:
    with suppress(OSError, UnicodeError):
        return path.read_text().strip()
    return ""
