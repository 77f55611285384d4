import numpy as np

def supported() -> list[str]:
    """The instruction sets that this CPU can run, slowest first."""

class Kernels:
    name: str
    def __init__(self, name: str) -> None: ...
    def handles(self, format: int) -> bool: ...
    def weaving(self, format: int) -> tuple[int, int] | None:
        """If the format can be woven: the rows in a strip, and the bytes of a block before its first word."""

    def dequantize(self, format: int, blocks: np.ndarray, values: np.ndarray) -> None:
        """Decode flat uint8 `blocks` into flat float32 `values`."""
