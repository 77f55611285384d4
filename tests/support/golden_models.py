"""The small reference models, and how closely a result must match them."""

from functools import cache
from pathlib import Path

import numpy as np

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = sorted(folder.name for folder in GOLDEN.iterdir() if (folder / "model.gguf").exists())
MOE_CASES = [case for case in CASES if case not in ("llama", "gemma4-dense")]
#: Those with an index, pooled caches or hashed n-grams.
SPARSE = [f"../families/{case}" for case in ("glm-dsa", "glm5-next", "deepseek4", "qwen4exp")]
#: One for each other kind of cache: full attention, windows, chunks, latent attention, the delta rule and Mamba.
KINDS = ["qwen3moe", "gemma4-moe", "llama4", "deepseek3", "qwen35moe", "nemotron-puzzle"]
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


def threshold(case):
    """Quantised weights meet activations that are rounded to int8, and the reference's were not. That alone moves
    these narrow models' logits by 0.05; a misread block or scale moves them by more than 1."""
    return 0.1 if case == "gpt-oss-mxfp4" else THRESHOLD
