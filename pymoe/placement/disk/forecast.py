"""What to expect under a memory budget, from a model's sizes and a moment's measurement of the disk."""

import random
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial

from pymoe import system
from pymoe.crew import Crew
from pymoe.placement.disk.division import Division, Footprint, frame_bytes
from pymoe.placement.disk.fetching import READERS
from pymoe.placement.weights import Files

#: About a tenth of a second from a solid-state disk.
_SAMPLE_BYTES = 256 << 20
_MOST_REQUESTS = 1024


def disk_bytes(footprint: Footprint, division: Division, schedule: Sequence[int]) -> float:
    """Read for each token, if routers pick evenly. Real ones have favourites, and so read less."""
    running = [(layer, count) for layer in footprint.layers if (count := schedule[layer.down.layer or 0])]
    rivals: Counter[int] = Counter()
    for layer, _ in running:
        rivals[frame_bytes(layer)] += layer.matrices[0].count
    missing = {size: max(1 - division.frames[size] / count, 0) for size, count in rivals.items()}
    return sum(count * layer.expert_bytes * missing[frame_bytes(layer)] for layer, count in running)


def disk_speed(footprint: Footprint, sample_bytes: int = _SAMPLE_BYTES) -> float:
    """Bytes a second, in reading experts at random as a budget does."""
    matrices = [matrix for layer in footprint.layers for matrix in layer.matrices]
    count = min(sample_bytes // max(matrix.slice_bytes for matrix in matrices) + 1, _MOST_REQUESTS)
    views = (matrix.slices[random.randrange(matrix.count)] for matrix in random.choices(matrices, k=count))
    extents = list(map(footprint.extent, views))
    files, memory = Files(footprint, direct=True), system.reserve(max(extent.span for extent in extents))
    memory.fill(0)
    start = time.perf_counter()
    Crew(READERS, "pymoe-reader").run([partial(files.read, each, memory) for each in extents])  # the bytes go unused
    return sum(extent.size for extent in extents) / (time.perf_counter() - start)
