"""Progress bars, for callers that asked for them. They go to stderr, and only if that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(label: str, total: int, unit: str = "it", show: bool = True) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each amount done. The unit `B` is scaled to kB, MB and so on."""
    if not (show and sys.stderr and sys.stderr.isatty()):
        yield lambda amount: None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total, unit=unit, unit_scale=unit == "B", leave=False, dynamic_ncols=True) as bar:
        yield bar.update
