"""Copying a matrix into the order of csrc/kernels/weaving.h."""

import numpy as np


def weave(stored: np.ndarray, out: np.ndarray, block_bytes: int, strip: int, lead: int) -> None:
    """Both are uint8 [rows, row bytes], in whole strips of rows."""
    blocks = stored.reshape(len(stored) // strip, strip, -1, block_bytes)
    woven, end = out.reshape(len(blocks), -1, strip * block_bytes), block_bytes - (block_bytes - lead) % 4
    for start, stop, size in (0, lead, lead), (lead, end, 4), (end, block_bytes, block_bytes - end):
        if stop > start:
            target = woven[..., start * strip : stop * strip].view(f"u{size}").reshape(*woven.shape[:2], -1, strip)
            target[...] = blocks[..., start:stop].view(f"u{size}").transpose(0, 2, 3, 1)
