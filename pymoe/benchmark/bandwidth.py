"""The most bytes a second that a number of threads can read from memory."""

import time

from pymoe import system
from pymoe.kernels import _runtime

_MEGABYTE = 1 << 20
# Far more than the caches that the threads can reach, and tens of milliseconds for each read.
LEAST_MEGABYTES, THREAD_MEGABYTES = 512, 64
#: Runs that a thread reads side by side, and how far it prefetches. Which is fastest depends on the CPU.
PATTERNS = [(streams, ahead) for streams in (1, 2, 4, 8) for ahead in (0, 1024, 4096)]
_FINALISTS, _FINAL_READS = 2, 4


def read_bandwidth(threads: int) -> float:
    """The fastest single read among all patterns: disturbances only ever slow one down."""
    wanted = max(LEAST_MEGABYTES, THREAD_MEGABYTES * min(threads, system.cpu_limit()))
    memory = system.reserve(max(min(wanted, system.available_memory() // 4 // _MEGABYTE), 1) * _MEGABYTE)
    pool = _runtime.Pool(threads, system.cpu_limit())
    _runtime.fill_memory(pool, memory)

    def seconds(pattern: tuple[int, int]) -> float:
        start = time.perf_counter()
        _runtime.read_memory(pool, memory, *pattern)
        return time.perf_counter() - start

    heats = sorted((seconds(pattern), pattern) for pattern in PATTERNS)
    finals = [seconds(pattern) for _, pattern in heats[:_FINALISTS] * _FINAL_READS]
    return memory.nbytes / min(heats[0][0], *finals)
