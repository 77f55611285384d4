"""The small reference models, and how closely a result must match them."""

from functools import cache
from pathlib import Path

import numpy as np

GOLDEN, FAMILIES = (Path(__file__).parents[1] / name for name in ("golden", "families"))
#: Those under `golden` also have expected routing, and logits under a schedule.
CASES, FAMILY_CASES = (sorted(path.parent.name for path in root.glob("*/model.gguf")) for root in (GOLDEN, FAMILIES))
ALL_CASES = CASES + FAMILY_CASES
MOE_CASES = [case for case in CASES if case not in ("llama", "gemma4-dense")]
#: Those with an index, pooled caches or hashed n-grams.
SPARSE = ["glm-dsa", "glm5-next", "deepseek4", "qwen4exp", "minimax-m3"]
#: One for each other kind of cache: full attention, windows, chunks, latent attention, the delta rule and Mamba.
KINDS = ["qwen3moe", "gemma4-moe", "llama4", "deepseek3", "qwen35moe", "nemotron-puzzle"]
THRESHOLD = 0.02


def model_path(case):
    return (FAMILIES if case in FAMILY_CASES else GOLDEN) / case / "model.gguf"


@cache
def expected(case):
    with np.load(model_path(case).with_name("expected.npz")) as arrays:
        return dict(arrays)


def distance(found, wanted):
    """The largest difference, in standard deviations of the wanted logits."""
    assert found.shape == wanted.shape
    return np.abs(found - wanted).max() / wanted.std()


def threshold(case):
    """Quantised weights meet activations that are rounded to int8, and the reference's were not. That alone moves
    these narrow models' logits by 0.05; a misread block or scale moves them by more than 1."""
    return 0.1 if case == "gpt-oss-mxfp4" else THRESHOLD
