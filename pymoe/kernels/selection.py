"""Finding the largest few of many numbers."""

import numpy as np

# `largest` folds the values into this many rows: enough to shrink its partition, few enough to gather k columns.
_FOLD = 32


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` largest values, in ascending order. Ties go to the lowest index."""
    if count >= values.size:
        return np.arange(values.size)
    columns = values.size // _FOLD
    if count * 8 > columns:
        return _largest_by_partition(values, count)
    # One pass finds each column's maximum. The largest values lie in the columns with the largest maxima.
    maxima = values[: _FOLD * columns].reshape(_FOLD, columns).max(axis=0)
    threshold = max(np.partition(maxima, -count)[-count], np.finfo(np.float32).min)
    chosen = (np.arange(0, _FOLD * columns, columns)[:, None] + np.flatnonzero(maxima >= threshold)).ravel()
    chosen = np.concatenate([chosen, np.arange(_FOLD * columns, values.size)])
    return chosen[_largest_by_partition(values[chosen], min(count, chosen.size))]


def _largest_by_partition(values: np.ndarray, count: int) -> np.ndarray:
    threshold = np.partition(values, -count)[-count]
    indices = np.flatnonzero(values >= threshold)
    if indices.size > count:
        indices = np.delete(indices, np.flatnonzero(values[indices] == threshold)[count - indices.size :])
    return indices
