"""The small reference models, and how closely a result must match them."""

from functools import cache
from pathlib import Path

import numpy as np

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = sorted(folder.name for folder in GOLDEN.iterdir() if (folder / "model.gguf").exists())
MOE_CASES = [case for case in CASES if case not in ("llama", "gemma4-dense")]
THRESHOLD = 0.02


def model_path(case):
    return GOLDEN / case / "model.gguf"


@cache
def expected(case):
    with np.load(GOLDEN / case / "expected.npz") as arrays:
        return dict(arrays)


def distance(found, wanted):
    """The largest difference, in standard deviations of the wanted logits."""
    assert found.shape == wanted.shape
    return np.abs(found - wanted).max() / wanted.std()
