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

import pymoe
from pymoe.engine.costs import weight_bytes
from pymoe.files.text import read_text
from pymoe.quality.chart import write_chart
from pymoe.quality.perplexity import measure_runs, text_chunks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="in BF16")
    parser.add_argument("--prose", required=True)
    parser.add_argument("--budgets", nargs="*", default=[])
    parser.add_argument("--file", action="append", default=[], metavar="SERIES=PATH")
    parser.add_argument("--folder", type=Path, default=Path())
    parser.add_argument("--chunks", type=int, default=4, help="from each text")
    parser.add_argument("-c", "--ctx-size", type=int, default=512, help="tokens in a chunk")
    parser.add_argument("--chart", metavar="OUT.svg")
    args = parser.parse_args()
    files = [tuple(named.split("=", 1)) for named in args.file]
    for budget in args.budgets:
        files.append(("pymoe, for a budget", path := args.folder / f"{Path(args.model).stem}-{budget}.gguf"))
        if not path.exists():
            command = [sys.executable, "-m", "pymoe", "convert", args.model, "--bytes-per-token", budget, "-o", path]
            subprocess.run(command, check=True)
    engines = [pymoe.load(path).engine for path in (args.model, *(path for _, path in files))]
    texts = read_text(args.prose)[-40_000:], inspect.getsource(argparse)[20_000:]
    chunks = [chunk for text in texts for chunk in text_chunks(engines[0].tokenizer, text, args.ctx_size, args.chunks)]
    qualities = measure_runs([(engine.runner, engine.file_schedule) for engine in engines], chunks, unscored=0.25)
    series = defaultdict(list)
    for (name, path), engine, quality in zip(files, engines[1:], qualities[1:], strict=True):
        read = (weight_bytes(engine.runner.logits, [0] * len(engine.file_schedule)) + quality.expert_bytes) / 1e6
        series[name].append((read, quality.kl_divergence.value))
        print(f"{name}, {Path(path).name}: {read:.0f} MB a token, KL {quality.kl_divergence.value:.4f}")
    if args.chart:
        write_chart(args.chart, {Path(args.model).stem: series}, cost="MB read for a token", base="BF16")


if __name__ == "__main__":
    main()
