import numpy as np

def encode(type: int, blocks: np.ndarray, out: np.ndarray) -> bool: ...

DIRECTIONS: int

def encode_roughly(
    rows: np.ndarray, factors: np.ndarray, directions: np.ndarray, amounts: np.ndarray, out: np.ndarray
) -> np.ndarray: ...
