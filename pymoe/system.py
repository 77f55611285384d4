"""What pymoe asks of the operating system. Everything particular to Linux, macOS or Windows is here."""

import ctypes
import errno
import mmap
import os
import platform
import re
import shlex
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

if sys.platform == "win32":
    import msvcrt
    import winreg
else:
    import fcntl

_LINUX, _WINDOWS = sys.platform == "linux", sys.platform == "win32"
_GENERIC_READ, _SHARE_ALL, _OPEN_EXISTING, _OVERLAPPED, _NO_BUFFERING = 1 << 31, 7, 3, 1 << 30, 1 << 29
_FSCTL_SET_SPARSE, _ERROR_HANDLE_EOF, _ERROR_IO_PENDING = 0x900C4, 38, 997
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
    if _WINDOWS:
        return min(fastest_cores(_windows_cores()) or cpu_limit(), cpu_limit())
    topology = root / "sys/devices/system/cpu"
    efficient, low_power = (_listed(root / f"sys/devices/cpu_{kind}/cpus") for kind in ("atom", "lowpower"))
    cpus = usable_cpus() - efficient - low_power or usable_cpus() - low_power or usable_cpus()
    cores = {_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    return min(_mac_number("hw.perflevel0.physicalcpu") or len(cores), cpu_limit(root))


def fastest_cores(records: bytes) -> int:
    """How many cores are of the fastest kind, by Windows' records: each has its size at byte 4 and its kind at 9."""
    kinds, at = [], 0
    while at < len(records):
        size, kind = struct.unpack_from("<4xIxB", records, at)
        kinds.append(kind)
        at += size
    return kinds.count(max(kinds, default=0))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that the process could fill without swapping, cgroup limits included."""
    if _WINDOWS:
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its size, all memory, what is available, and more
        _kernel32().GlobalMemoryStatusEx(status)
        return min(status[2], status[4])  # Windows also refuses what its page file could not back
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
    if sys.platform == "win32":
        key = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key) as processor:
            return winreg.QueryValueEx(processor, "ProcessorNameString")[0].strip()
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def user_cache_folder() -> Path:
    """Where programs keep what they can make again."""
    usual = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA") or "~/AppData/Local"}
    return Path(os.environ.get("XDG_CACHE_HOME") or usual.get(sys.platform, "~/.cache")).expanduser()


def split_command(line: str) -> list[str]:
    """The words of a command line. On Windows, a backslash is part of a path."""
    return shlex.split(line.replace("\\", "\\\\") if _WINDOWS else line)


def after_fork(mend: Callable[[], None]) -> None:
    """Have a function called in every forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=mend)


def reserve(size: int, huge: bool = True) -> np.ndarray:
    """Zeroed bytes that take memory only where they are touched, and return to the system with the last view."""
    huge = huge and _LINUX and size >= _HUGE_PAGE
    private: dict[str, Any] = {} if _WINDOWS else {"flags": mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS}
    try:
        region = mmap.mmap(-1, max(size, 1) + huge * _HUGE_PAGE, **private)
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
    if _WINDOWS:  # a mapped file cannot shrink there, so touching its pages is safe
        span = (ctypes.c_size_t * 2)(mapped.ctypes.data, mapped.nbytes)
        _kernel32().PrefetchVirtualMemory(ctypes.c_void_p(-1), ctypes.c_size_t(1), span, 0)
        mapped[:: mmap.PAGESIZE].sum()
    _advise(mapped, _MADV_POPULATE_READ)


def let_go(mapped: np.ndarray) -> None:
    """Take rows [rows, row bytes] of a file's map out of this process's memory. They come back if they are read.

    It must never be given other memory, which it would zero.
    """
    if len(mapped) and not mapped.flags.writeable:
        size = (len(mapped) - 1) * mapped.strides[0] + mapped.shape[1]
        if _WINDOWS:  # which drops pages that were never locked from the working set
            _kernel32().VirtualUnlock(ctypes.c_void_p(mapped.ctypes.data), ctypes.c_size_t(size))
        _advise(mapped, _MADV_DONTNEED, size)


def open_for_reads(path: Path, uncached: bool) -> int:
    """A descriptor for `read_at`. Uncached reads pass by the page cache where they can, and must be of whole pages."""
    if sys.platform == "win32":
        flags, access = _OVERLAPPED | _NO_BUFFERING * uncached, ctypes.c_uint32(_GENERIC_READ)
        if (handle := _kernel32().CreateFileW(str(path), access, _SHARE_ALL, None, _OPEN_EXISTING, flags, None)) == -1:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_RDONLY)
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_DIRECT", 0) * uncached)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return os.open(path, os.O_RDONLY)
    if uncached and hasattr(fcntl, "F_NOCACHE"):
        fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
    return descriptor


def read_at(descriptor: int, memory: np.ndarray, offset: int) -> int:
    """Read some bytes from that place in a file, and return how many. Any number of threads may do so at once."""
    if sys.platform == "win32":
        api, handle, count = _kernel32(), ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), ctypes.c_uint32()
        event = api.CreateEventW(None, True, False, None)
        request = (ctypes.c_uint64 * 4)(0, 0, offset, event)  # OVERLAPPED
        has_begun = api.ReadFile(handle, ctypes.c_void_p(memory.ctypes.data), min(len(memory), 1 << 30), None, request)
        has_begun = has_begun or ctypes.get_last_error() == _ERROR_IO_PENDING
        is_done = has_begun and api.GetOverlappedResult(handle, request, ctypes.byref(count), True)
        error = ctypes.get_last_error()
        api.CloseHandle(ctypes.c_void_p(event))
        if not is_done and error != _ERROR_HANDLE_EOF:
            raise ctypes.WinError(error)
        return count.value
    return os.preadv(descriptor, [memory.data], offset)


def extend_sparsely(file: BinaryIO, size: int) -> None:
    """Make a file that long, with zeros that take no room on the disk."""
    if sys.platform == "win32":  # `truncate` would write them
        handle, unused = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.byref(ctypes.c_uint32())
        _kernel32().DeviceIoControl(handle, _FSCTL_SET_SPARSE, None, 0, None, 0, unused, None)
        if file.seek(0, os.SEEK_END) < size:
            file.seek(size - 1)
            file.write(b"\0")
        file.flush()
    else:
        file.truncate(size)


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
    if number := _POLICY_CALLS.get(platform.machine(), {}).get(name):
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


@cache
def _kernel32() -> Any:
    if sys.platform == "win32":
        library = ctypes.WinDLL("kernel32", use_last_error=True)
        library.CreateFileW.restype = library.CreateEventW.restype = ctypes.c_ssize_t
        return library


def _windows_cores() -> bytes:
    records, size = ctypes.create_string_buffer(1 << 18), ctypes.c_uint32(1 << 18)
    return (
        records.raw[: size.value]
        if _kernel32().GetLogicalProcessorInformationEx(0, records, ctypes.byref(size))
        else b""
    )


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
        return path.read_text("utf-8").strip()
    return ""
