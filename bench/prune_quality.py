"""Perplexity after dropping experts by `pymoe prune`'s ranking and at random, on text that the ranking did not see.

The first half of the text is scored, and the second half ranks. Bans stand in for pruned files: the logits are equal.
"""

import argparse

import numpy as np

import pymoe
from pymoe.files.text import read_text
from pymoe.quality.calibration import spread
from pymoe.quality.perplexity import measure, text_chunks
from pymoe.quality.prune import check_prunable, importance, most_important


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("-f", "--file", required=True)
    parser.add_argument("--keep", type=int, default=24)
    parser.add_argument("--chunks", type=int, default=8, help="from each half")
    parser.add_argument("-c", "--ctx-size", type=int, default=512, help="tokens in a chunk")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("-t", "--threads", type=int)
    args = parser.parse_args()
    model = pymoe.load(args.model, threads=args.threads)
    engine = model.engine
    check_prunable(engine, args.keep)
    mixtures = engine.graph.mixtures
    chunks = spread(text_chunks(engine.tokenizer, read_text(args.file), args.ctx_size), 2 * args.chunks)
    scored, ranking = chunks[: len(chunks) // 2], chunks[len(chunks) // 2 :]

    worths = {"Ranked": importance(engine.runner, ranking, model.schedule)}
    for seed in range(args.seeds):
        random = np.random.default_rng(seed)
        worths[f"At random, seed {seed}"] = {layer: random.random(m.experts) for layer, m in mixtures.items()}
    schedules = {"None": model.schedule}
    for name, worth in worths.items():
        ban = {n: set(range(m.experts)) - set(most_important(m, worth[n], args.keep)) for n, m in mixtures.items()}
        schedules[name] = model.make_schedule(ban=ban)

    print("| Experts dropped | Perplexity | KL divergence |\n|---|---|---|")
    for name, quality in zip(schedules, measure(engine.runner, scored, list(schedules.values())), strict=True):
        perplexity = quality.perplexity
        print(f"| {name} | {perplexity.value:.1f} ± {perplexity.stderr:.1f} | {quality.kl_divergence.value:.2f} |")


if __name__ == "__main__":
    main()
