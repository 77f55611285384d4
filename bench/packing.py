"""What `repack` costs and gains: the time to the first token, decode before and after packing, and peak memory.

    python -m bench.packing model.gguf

Each run is a fresh process, with the file in the page cache. The settings take turns, and each figure is a median.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Literal

import numpy as np

import pymoe
from pymoe.benchmark.tables import markdown

SETTINGS: tuple[bool | Literal["auto"], ...] = False, "auto", True
COLUMNS = ["First token, s", "Decode at once, t/s", "Packed after, s", "Decode then, t/s", "Weights, MiB", "Peak, MiB"]


def measure(repack: bool | Literal["auto"], args: argparse.Namespace) -> list[float]:
    start = time.perf_counter()
    model = pymoe.load(args.model, threads=args.threads, repack=repack, draft="off")
    model.generate(range(30, 30 + args.prompt), 1)
    first = time.perf_counter() - start

    def decode() -> float:
        return model.generate([30], args.tokens, seed=0, temperature=50, ignore_eos=True).timings.decode_per_second

    early = decode()
    model.engine.store.wait_until_loaded()
    done, late = time.perf_counter() - start, decode()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [first, early, done, late, model.engine.store.weight_bytes / 2**20, peak / 2**20]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-p", "--prompt", type=int, default=32)
    parser.add_argument("-n", "--tokens", type=int, default=32)
    parser.add_argument("-r", "--rounds", type=int, default=3)
    args = parser.parse_args()
    found = np.empty((args.rounds, len(SETTINGS), len(COLUMNS)))
    for round, setting in np.ndindex(found.shape[:2]):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found[round, setting] = process.submit(measure, SETTINGS[setting], args).result()
    mapped, auto, _ = medians = np.median(found, axis=0)
    rows = [[str(setting), *(f"{each:.4g}" for each in row)] for setting, row in zip(SETTINGS, medians, strict=True)]
    print(markdown(["repack", *COLUMNS], rows))
    print(f"auto: the first token takes {auto[0] / mapped[0]:.2f} times the mapped file's time,")
    print(f"and the peak is {auto[5] / auto[4]:.2f} times the packed weights")


if __name__ == "__main__":
    main()
