"""The two-pass head against the whole one: its time, and how far it moves the choice of token.

python -m bench.head granite.gguf prose.txt code.py other-languages.txt --positions 20000
"""

import argparse
import time
from collections import defaultdict

import numpy as np

import pymoe
from pymoe.engine.head import OutputHead
from pymoe.files.text import read_text
from pymoe.generation.sampler import Sampling
from pymoe.kernels.selection import largest

CHUNK = 512


def distribution(logits: np.ndarray, s: Sampling) -> np.ndarray:
    ids = largest(logits, s.top_k)
    ids = ids[np.argsort(-logits[ids], kind="stable")]
    weights = np.exp(logits[ids] - logits[ids[0]], dtype=np.float64)
    kept = (np.cumsum(weights) - weights < s.top_p * weights.sum()) & (weights >= s.min_p)
    chances = np.zeros(len(logits))
    chances[ids[kept]] = weights[kept] ** (1 / s.temperature)
    return chances / chances.sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--positions", type=int, default=2000)
    args = parser.parse_args()
    model, sampling = pymoe.load(args.model), Sampling()
    head = OutputHead.of(model._engine().runner, is_exact=False)
    head.has_two_passes, start = True, time.perf_counter()
    while not head.rough_copy():
        pass
    print(f"building the copy: {time.perf_counter() - start:.2f} s")
    each, misses, shifts, seconds = -(-args.positions // len(args.texts)), 0, [], defaultdict(list)
    for ids in (model.tokenize(read_text(path)[: 20 * each])[:each] for path in args.texts):
        for chunk in (ids[at : at + CHUNK] for at in range(0, len(ids), CHUNK)):
            states = model.tap(chunk, "output_norm")["output_norm"]
            together, sampled = head.logits(states), head.logits(states)
            for index, whole in enumerate(together.whole):
                misses += together.row(index).argmax() != whole.argmax()
                row = sampled.row(index, sampling.top_k)
                shifts.append(np.abs(distribution(row, sampling) - distribution(whole, sampling)).sum() / 2)
            for state in states[::16, None]:
                for name, best in ("whole", model.vocab_size), ("greedy", 1), ("sampled", sampling.top_k):
                    start = time.perf_counter()
                    head.logits(state).row(0, best)
                    seconds[name].append(time.perf_counter() - start)
    print(f"{len(shifts)} positions: {misses} other greedy tokens; mean total variation {np.mean(shifts):.1e}")
    print("mean ms:", ", ".join(f"{name} {1e3 * np.mean(times):.2f}" for name, times in seconds.items()))


if __name__ == "__main__":
    main()
