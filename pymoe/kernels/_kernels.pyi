import numpy as np

#: Added to a type id, it names the packed layout of that type.
PACKED: int
PANEL_ROWS: int

def supported() -> list[str]:
    """The instruction sets that this CPU can run, slowest first."""

class Kernels:
    name: str
    #: How one token reads packed weights: the streams and the lead of `pm_fetching` in csrc/kernels/products.h.
    fetching: tuple[int, int]
    def __init__(self, name: str) -> None: ...
    def handles(self, format: int) -> bool: ...
    def packed_bytes(self, format: int, rows: int, columns: int) -> int:
        """The size of a packed copy, whose rows are padded to whole panels; 0 if the format has no packed layout."""

    def pack(self, format: int, source: int, stride: int, rows: int, columns: int, target: int) -> None:
        """Write a packed copy of the rows at `source` to `target`, without the GIL. Panels follow each other."""

    def dequantize(self, format: int, blocks: np.ndarray, values: np.ndarray) -> None:
        """Decode flat uint8 `blocks` into flat float32 `values`."""
