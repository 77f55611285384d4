"""Embedding many passages, beside llama.cpp on the same file and sentence-transformers on the checkpoint.

    python -m bench.embeddings minilm-Q8_0.gguf -f wiki.test.raw --peer llama-embedding --checkpoint all-MiniLM-L6-v2

The engines take turns, and each figure is a median. Tokenising counts. The peer's time for one passage is taken off its
time for all, so that loading and starting do not.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pymoe
from pymoe.benchmark.tables import markdown
from pymoe.files.text import read_text
from pymoe.system import default_threads, split_command


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peer_seconds(command: list[str], passages: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "passages")).write_text("\n".join(passages), "utf-8")
        # Printing the vectors as `raw` would count too, and `none` is a format that prints nothing.
        line = [*command, "-f", str(path), "--embd-output-format", "none"]
        return timed(lambda: subprocess.run(line, check=True, capture_output=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("-f", "--file", required=True, help="a text to cut into passages")
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--words", type=int, default=50, help="in a passage, on average")
    parser.add_argument("--peer", action="append", default=[], help="llama-embedding, with flags of its own")
    parser.add_argument("--checkpoint", help="for sentence-transformers")
    parser.add_argument("-t", "--threads", type=int, default=default_threads())
    parser.add_argument("-r", "--rounds", type=int, default=3)
    args = parser.parse_args()
    words = iter(read_text(args.file).split())
    lengths = (args.words // 2 + number * 7 % (args.words + 1) for number in range(args.passages))
    passages = [" ".join(next(words, "the") for _ in range(length)) for length in lengths]

    model = pymoe.load(args.model, threads=args.threads)
    model.engine.store.wait_until_loaded()
    engines = {"pymoe": lambda: timed(lambda: model.embed(passages, truncate=True))}
    for peer in args.peer:
        command = [*split_command(peer), "-m", str(model.path), "-t", str(args.threads)]
        engines[peer] = lambda line=command: peer_seconds(line, passages) - peer_seconds(line, passages[:1])  # type: ignore[misc]
    if args.checkpoint:
        import torch
        from sentence_transformers import SentenceTransformer

        torch.set_num_threads(args.threads)
        theirs = SentenceTransformer(args.checkpoint, device="cpu")
        engines["sentence-transformers"] = lambda: timed(lambda: theirs.encode(passages))
    rounds = [[measure() for measure in engines.values()] for _ in range(args.rounds)]
    seconds = [statistics.median(each) for each in zip(*rounds, strict=True)]
    rows = [
        [name, f"{len(passages) / took:.1f}", f"{took / seconds[0]:.2f}"]
        for name, took in zip(engines, seconds, strict=True)
    ]
    print(markdown(["Engine", "Passages a second", "pymoe is faster by"], rows))


if __name__ == "__main__":
    main()
