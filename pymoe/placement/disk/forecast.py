"""What to expect under a memory budget, from a model's sizes and a moment's measurement of the disk."""

import random
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from pymoe import system
from pymoe.files.model_file import ModelFile
from pymoe.files.reader import Reader
from pymoe.placement.disk.division import Division, Footprint, slot_bytes
from pymoe.placement.disk.streaming import READERS

#: About a tenth of a second from a solid-state disk.
_SAMPLE_BYTES = 256 << 20
_MOST_REQUESTS = 1024


def disk_bytes(footprint: Footprint, division: Division, schedule: Sequence[int]) -> float:
    """Read for each token, if routers pick evenly. Real ones have favourites, and so read less."""
    running = [mixture for mixture in footprint.mixtures if schedule[mixture.layer]]
    rivals: Counter[int] = Counter()
    for mixture in running:
        rivals[slot_bytes(mixture)] += mixture.experts
    missing = {size: max(1 - division.slots[size] / count, 0) for size, count in rivals.items()}
    return sum(schedule[mixture.layer] * mixture.expert_bytes * missing[slot_bytes(mixture)] for mixture in running)


def disk_speed(file: ModelFile, footprint: Footprint, sample_bytes: int = _SAMPLE_BYTES) -> float:
    """Bytes a second, in reading experts at random as a budget does."""
    matrices = [matrix for mixture in footprint.mixtures for matrix in mixture.matrices]
    count = min(sample_bytes // max(matrix.slice_bytes for matrix in matrices) + 1, _MOST_REQUESTS)
    views = (matrix.slices[random.randrange(matrix.count)] for matrix in random.choices(matrices, k=count))
    extents = [extent for view in views if (extent := footprint.locator.extent(view))]
    reader, memory = Reader(file, direct=True), system.reserve(max(extent.span for extent in extents))
    memory.fill(0)
    with ThreadPoolExecutor(READERS) as threads:
        start = time.perf_counter()
        list(threads.map(lambda extent: reader.read(extent, memory), extents))  # nobody looks at the bytes
        return sum(extent.size for extent in extents) / (time.perf_counter() - start)
