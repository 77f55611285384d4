"""KL divergence against bytes read for a token: files made for each budget, beside any others.

    python -m bench.frontier granite-bf16.gguf --prose wiki.test.raw --budgets 182M 271M --file "llama.cpp=Q2_K.gguf"

The text is 4 chunks of 512 tokens from near the end of the prose and 4 of Python's standard library, none of which
calibration sees. The last three quarters of each are scored. Files that are already in --folder are not made again.
"""

import argparse
import inspect
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

import pymoe
from pymoe.engine.costs import weight_bytes
from pymoe.engine.step import Taps
from pymoe.files.text import read_text
from pymoe.quality.chart import write_chart
from pymoe.quality.perplexity import text_chunks

CHUNK, EACH = 512, 4


def predict(model: pymoe.Model, chunk: list[int]) -> tuple[np.ndarray, float]:
    """Log-probabilities, and the mean bytes of weights that a token read."""
    engine, taps = model._engine(), Taps(routing=True)
    logits = engine.runner.evaluate(engine.runner.context(model.schedule), chunk, CHUNK * 3 // 4, taps)
    picks = {layer: sum((step >= 0).sum() for step in steps) / CHUNK for layer, steps in taps.experts.items()}
    routed = sum(count * engine.graph.mixtures[layer].expert_bytes for layer, count in picks.items())
    return log_softmax(logits, axis=1), weight_bytes(engine.runner.logits, [0] * len(model.schedule)) + routed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="in BF16")
    parser.add_argument("--prose", required=True)
    parser.add_argument("--budgets", nargs="*", default=[])
    parser.add_argument("--file", action="append", default=[], metavar="SERIES=PATH")
    parser.add_argument("--folder", type=Path, default=Path())
    parser.add_argument("--chart", default=Path(__file__).parents[1] / "docs/frontier.svg")
    args = parser.parse_args()
    files = [tuple(named.split("=", 1)) for named in args.file]
    for budget in args.budgets:
        files.append(("pymoe, for a budget", path := args.folder / f"{Path(args.model).stem}-{budget}.gguf"))
        if not path.exists():
            command = [sys.executable, "-m", "pymoe", "convert", args.model, "--bytes-per-token", budget, "-o", path]
            subprocess.run(command, check=True)
    reference, models = pymoe.load(args.model), [pymoe.load(path) for _, path in files]
    texts = read_text(args.prose)[-40_000:], inspect.getsource(argparse)[20_000:]
    figures = defaultdict(list)
    for chunk in (chunk for text in texts for chunk in text_chunks(reference.tokenizer, text, CHUNK, EACH)):
        wanted = predict(reference, chunk)[0]
        for model in models:
            found, read = predict(model, chunk)
            figures[model].append((read / 1e6, (np.exp(wanted) * (wanted - found)).sum(1).mean()))
    series = defaultdict(list)
    for (name, path), model in zip(files, models, strict=True):
        read, divergence = np.mean(figures[model], axis=0)
        series[name].append((read, divergence))
        print(f"{name}, {Path(path).name}: {read:.0f} MB a token, KL {divergence:.4f}")
    write_chart(args.chart, {Path(args.model).stem: series}, cost="MB read for a token", base="BF16")


if __name__ == "__main__":
    main()
