"""What a step of several tokens costs, and what a draft head would gain at given acceptance rates.

    python -m bench.drafts granite.gguf
    python -m bench.drafts qwen3.5.gguf --acceptance 0.3 0.8

The second is a simulation: the head runs, but its guesses are replaced by the reply's own tokens, some of them spoilt.
`pymoe bench --draft off,auto` times drafts from the context, on real replies.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from typing import Any
from unittest.mock import patch

import pymoe
from pymoe.engine.step import Piece
from pymoe.generation.drafts.networks import NetworkDrafter
from pymoe.quality.calibration import built_in_text


def step_costs(model: pymoe.Model) -> None:
    runner, ids, seconds = model.engine.runner, model.tokenize(built_in_text())[:1000], defaultdict(list)
    context = runner.context(model.schedule)
    runner.evaluate(context, ids[:100])
    for count in [1, 2, 3, 4, 8, 16] * 20:
        start = time.perf_counter()
        runner.step([Piece(context, ids[len(context) :][:count], count, tentative=count - 1)])
        seconds[count].append(time.perf_counter() - start)
    for count, times in seconds.items():
        ratio = statistics.median(ours / plain for ours, plain in zip(times, seconds[1], strict=True))
        print(f"a step of {count} tokens: {ratio:.2f} plain steps")


def simulate(model: pymoe.Model, rates: list[float], tokens: int, rounds: int) -> None:
    prompt, options = list(range(260, 292)), dict[str, Any](seed=0, temperature=50, ignore_eos=True)
    propose, coin, gains = NetworkDrafter.propose, random.Random(0), defaultdict(list)
    for rate in rates * rounds:
        plain = model.generate(prompt, tokens, draft="off", **options)

        def replay(drafter, context, ids, count, known=prompt + plain.tokens, rate=rate):  # type: ignore[no-untyped-def]
            draft = propose(drafter, context, ids, count)
            draft[:] = [id - (coin.random() > rate) for id in known[len(ids) :][:count]]
            return draft

        with patch.object(NetworkDrafter, "propose", replay):
            drafted = model.generate(prompt, tokens, draft="head", **options)
        assert drafted == plain
        gains[rate].append(drafted.timings.decode_per_second / plain.timings.decode_per_second)
    for rate, found in gains.items():
        print(f"acceptance {rate}: {statistics.median(found):.2f} times as fast, of {[round(g, 2) for g in found]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("-md", "--model-draft")
    parser.add_argument("--acceptance", type=float, nargs="+")
    parser.add_argument("-n", "--tokens", type=int, default=64)
    parser.add_argument("-r", "--rounds", type=int, default=3)
    args = parser.parse_args()
    model = pymoe.load(args.model, draft_model=args.model_draft)
    model.engine.store.wait_until_loaded()
    if args.acceptance:
        simulate(model, args.acceptance, args.tokens, args.rounds)
    else:
        step_costs(model)


if __name__ == "__main__":
    main()
