import numpy as np

def encode(type: int, blocks: np.ndarray, out: np.ndarray) -> bool: ...

DIRECTIONS: int

def encode_roughly(
    rows: np.ndarray, factors: np.ndarray, directions: np.ndarray, amounts: np.ndarray, out: np.ndarray
) -> np.ndarray: ...
def round_block(
    shape: tuple[int, ...], values: np.ndarray, targets: np.ndarray, weights: np.ndarray, feedback: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...
