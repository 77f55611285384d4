"""Time and memory of five jobs, at a usual size and at ten times that.

    python -m bench.scaling tests/golden/granitemoe/model.gguf

A tiny model leaves little but the cost of the code around the kernels, and of attention. Each run is a process of its
own, and its memory is the growth of that process's peak.
"""

import argparse
import math
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pymoe
from pymoe.cli.main import main as command
from pymoe.quality.calibration import built_in_text


def text(model: pymoe.Model, tokens: int) -> str:
    ids = model.tokenize(built_in_text())
    return model.detokenize(ids[at % len(ids)] for at in range(tokens))


def prompt(model: pymoe.Model, tokens: int, path: str) -> None:
    model.generate(text(model, tokens), 1)


def conversation(model: pymoe.Model, turns: int, path: str) -> None:
    messages = []
    for turn in range(turns):
        messages.append({"role": "user", "content": f"What comes after {turn}?"})
        messages.append({"role": "assistant", "content": model.chat(messages, max_tokens=8, seed=0).content})


def reply(model: pymoe.Model, tokens: int, path: str) -> None:
    model.generate("Hi", tokens, ignore_eos=True, seed=0, stop="never said")


def trace(model: pymoe.Model, tokens: int, path: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model.trace(text(model, tokens)).save(Path(folder, "trace.html"))


def calibration(model: pymoe.Model, copies: int, path: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with (source := Path(folder, "text")).open("w", encoding="utf-8") as file:
            file.writelines([built_in_text()] * copies)
        if command(["convert", path, "-f", str(source), "-o", str(Path(folder, "out.gguf"))]):
            raise SystemExit(1)


JOBS = {
    prompt: (4000, "tokens"),
    conversation: (20, "turns"),
    reply: (1000, "tokens"),
    trace: (1000, "tokens"),
    calibration: (64, "times 16 kB"),
}


def measure(job: str, size: int, path: str) -> tuple[float, float]:
    """Seconds, and megabytes on Linux."""
    model = pymoe.load(path, ctx_size=1 << 17)
    model.generate("Hi", 2)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    globals()[job](model, size, path)
    return time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--scale", type=float, default=1, help="multiply every size by this")
    args = parser.parse_args()
    print("| Job | Usual size | Seconds | MB | Seconds at ten times | MB at ten times |\n|---|---|---:|---:|---:|---:|")
    for job, (usual, unit) in JOBS.items():
        size = math.ceil(usual * args.scale)
        cells = [job.__name__.capitalize(), f"{size:,} {unit}"]
        for each in (size, 10 * size):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                seconds, megabytes = process.submit(measure, job.__name__, each, args.model).result()
            cells += [f"{seconds:.2f}", f"{megabytes:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
