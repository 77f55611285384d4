"""The rough copy of the output matrix: what a draft's guess saves by it, and what running ahead on it could.

    python -m bench.head model.gguf prose.txt code.py --positions 2000

To run ahead, greedy decoding would take the copy's token, check several states in one pass over the real matrix, and
take back the steps after a miss. Its gain here is worked out from the measured times and the share of misses.
"""

import argparse
import statistics
import time
from collections import defaultdict
from unittest.mock import patch

import numpy as np

import pymoe
from pymoe.engine import head as heads
from pymoe.engine.step import Piece
from pymoe.files.text import read_text

CHUNK = 512
BATCHES = 1, 4, 8, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--positions", type=int, default=2000)
    args = parser.parse_args()
    model = pymoe.load(args.model, draft="off")
    model.engine.store.wait_until_loaded()
    runner, start = model.engine.runner, time.perf_counter()
    head, context, seconds = runner.head, runner.context(model.schedule), defaultdict[str | int, list[float]](list)
    with patch.object(heads, "LEAST_BYTES", 0):
        list(head.prepare_guesses())
    print(f"building the copy: {time.perf_counter() - start:.2f} s")

    each, missed = -(-args.positions // len(args.texts)), list[bool]()
    for ids in (model.tokenize(read_text(path)[: 20 * each])[:each] for path in args.texts):
        for chunk in (ids[at : at + CHUNK] for at in range(0, len(ids), CHUNK)):
            states = model.tap(chunk, "output_norm")["output_norm"]
            for state, best in zip(states, head(states).argmax(1), strict=True):
                missed.append(head.guess(state[None], model.vocab_size) != best)
    for token in np.resize(ids, 16).tolist():
        for name in "guess", *BATCHES:  # each after the layers, which push the head out of the caches
            start = time.perf_counter()
            state = runner.states([Piece(context, [token])]).final
            seconds["layers"].append((middle := time.perf_counter()) - start)
            _ = head(state.repeat(name, axis=0)) if isinstance(name, int) else head.guess(state, model.vocab_size)
            seconds[name].append(time.perf_counter() - middle)

    typical, misses = {name: statistics.median(times) for name, times in seconds.items()}, np.mean(missed)
    print(f"the copy misses the best token at {sum(missed)} of {len(missed)} positions")
    print(f"median ms: the layers {1e3 * typical['layers']:.2f}, a guess {1e3 * typical['guess']:.2f}")
    for batch in BATCHES:
        kept = sum((1 - misses) ** place for place in range(batch))
        ahead = batch * (typical["layers"] + typical["guess"]) + typical[batch]
        gain = kept * (typical["layers"] + typical[1]) / ahead
        print(f"the real matrix for {batch}: {1e3 * typical[batch]:.2f} ms; running ahead: {gain:.2f} times as fast")


if __name__ == "__main__":
    main()
