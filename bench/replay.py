"""Simulate decoding on more cores than this machine has.

    python -m bench.replay model.gguf --threads 2 32 96 --layers 48

Real steps are planned for N threads and run on one, with each item timed. The items are then replayed on N simulated
threads, by the pool's own rules for dealing, stealing and counting. Python's time and the stages' serial starts count
as they were measured. Memory is unlimited, except in the column that caps it at this machine's bandwidth. Where this
machine has the cores, the real step is timed beside it. This needs a C compiler.
"""

import argparse
import ctypes
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

import pymoe
from pymoe import system
from pymoe.benchmark.bandwidth import read_bandwidth
from pymoe.benchmark.profile import stage_label
from pymoe.benchmark.tables import markdown
from pymoe.engine.costs import weight_cost
from pymoe.engine.program import Program, Step
from pymoe.engine.step import Piece
from pymoe.graph.values import Op

ROOT = Path(__file__).resolve().parent.parent
LOG_NUMBERS = 1 << 24


class Stage(NamedTuple):
    """A stage that threads share, in nanoseconds: the serial work before it, and its items."""

    ops: list[Op]
    serial: float
    items: np.ndarray


def compile_replay() -> ctypes.CDLL:
    sources = [ROOT / "bench/replay.c", ROOT / "csrc/run.c", ROOT / "csrc/system.c", *ROOT.glob("csrc/ops/*.c")]
    flags = ["-std=c11", "-O2", "-ffp-contract=off", "-shared", "-fPIC", "-pthread", f"-I{ROOT / 'csrc'}"]
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "replay.so")
        subprocess.run([*shlex.split(os.environ.get("CC", "cc")), *flags, *sources, "-lm", "-o", path], check=True)
        library = ctypes.CDLL(path)
    pointer, number = ctypes.c_void_p, ctypes.c_int
    library.record.argtypes, library.record.restype = [pointer, pointer, number, number, pointer], ctypes.c_long
    library.simulate.argtypes = [pointer, number, number, number, ctypes.c_double]
    library.simulate.restype = library.measure_transfer.restype = ctypes.c_double
    return library


class Decoder:
    """Takes one-token steps at a fixed depth, for real or with their items timed."""

    def __init__(self, model: pymoe.Model, depth: int, library: ctypes.CDLL) -> None:
        self.runner, self._library = model.engine.runner, library
        self._random, self._log = np.random.default_rng(0), np.ones(LOG_NUMBERS, np.float32)
        self._context = self.runner.context(model.schedule)
        self.runner.evaluate(self._context, self._ids(depth))
        self.runner.store.wait_until_loaded()

    def step(self) -> float:
        """Nanoseconds for a step whose pages are its own already."""
        context = self._context.fork()
        for token in self._ids(4):
            start = time.perf_counter_ns()
            self._calls: list[tuple[Program, int, int]] = []
            self.runner.step([Piece(context, [token])])
        return time.perf_counter_ns() - start

    def recorded_step(self) -> list[Stage]:
        """The last stage has no items, and holds all the time that was spent outside the runtime."""

        def record(program: Program, step: Step, start: int, stop: int, keep_sums: bool = False) -> None:
            began, used = time.perf_counter_ns(), sum(count for _, count, _ in self._calls)
            address = self._log[used:].ctypes.data
            count = self._library.record(program._program.address(), step.address(), start, stop, address)
            self._calls.append((program, count, time.perf_counter_ns() - began))

        with patch.object(Program, "run_stages", record):
            outside = float(self.step())
        stages, at = [], 0
        for program, count, took in self._calls:
            outside, end = outside - took, at + count
            timings = zip(program.stages, program.take_timings(), strict=True)
            shared = iter([ops for ops, (_, _, barriers) in timings if barriers] if count else [])
            while at < end:
                serial, items = float(self._log[at]), int(self._log[at + 1])
                if items:
                    stages.append(Stage(next(shared), serial, self._log[at + 2 : at + 2 + items].copy()))
                outside, at = outside + serial * (not items), at + 2 + items
        return [*stages, Stage([], outside, np.empty(0, np.float32))]

    def typical_step(self, steps: int) -> list[Stage]:
        """Each time is the median over that many steps, so that an interruption holds up no simulated thread."""
        runs = [self.recorded_step() for _ in range(steps)]
        return [
            Stage(alike[0].ops, statistics.median(s.serial for s in alike), np.median([s.items for s in alike], axis=0))
            for alike in zip(*runs, strict=True)
        ]

    def _ids(self, count: int) -> list[int]:
        return self._random.integers(self.runner.vocab_size, size=count).tolist()


def measure(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    library, cores = compile_replay(), system.cpu_limit()
    transfer = args.transfer or (min(library.measure_transfer() for _ in range(5)) if cores > 1 else 100)
    bandwidth = args.bandwidth or read_bandwidth(cores) / 1e9
    print(f"{system.cpu_name()}: a cache line changes cores in {transfer:.0f} ns; a read gets {bandwidth:.1f} GB/s.\n")
    for threads in dict.fromkeys([1, *args.threads]):
        with pymoe.load(args.model, threads=threads, draft="off") as model:
            decoder, schedule = Decoder(model, args.depth, library), model.schedule
            stages = decoder.typical_step(args.steps)
            real = statistics.median(decoder.step() for _ in range(args.steps)) if threads <= cores else None
        parts: Counter[str] = Counter()
        capped = 0.0
        for ops, serial, items in stages:
            shared = library.simulate(items.ctypes.data, len(items), threads, 1, transfer)
            repeats = args.layers / len(schedule) if args.layers and ops and ops[0].layer is not None else 1
            capped += serial + max(shared, sum(weight_cost(op, schedule).bytes for op in ops) / bandwidth)
            label = stage_label(ops) if ops else "outside the runtime"
            parts.update({f"before {label}" if ops else label: repeats * serial, label + " ": repeats * shared})
        yield {"threads": threads, "parts": +parts, "capped": capped, "real": real}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 8, 32, 96])
    parser.add_argument("--layers", type=int, help="for a cut-down file: the layers that the simulated model has")
    parser.add_argument("--depth", type=int, default=64, help="tokens in the context")
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--transfer", type=float, metavar="NS", help="a cache line's way between cores; else measured")
    parser.add_argument("--bandwidth", type=float, metavar="GB/S", help="the cap; else measured")
    parser.add_argument("--stages", action="store_true", help="also list where the simulated time goes")
    args = parser.parse_args()
    results = list(measure(args))
    alone, rows = results[0]["parts"].total(), []
    for result in results:
        threads, took, real = result["threads"], result["parts"].total(), result["real"]
        beside = [f"{result['capped'] / 1e6:.2f}", f"{real / 1e6:.2f}"] if real else ["", ""]
        rows.append([str(threads), f"{took / 1e6:.3f}", f"{alone / threads / took:.0%}", *beside])
    print(markdown(["Threads", "Simulated, ms", "Of linear", "This file, capped, ms", "This file, real, ms"], rows, 0))
    for result in results if args.stages else ():
        rows = [[label.strip(), f"{took / 1e3:.1f}"] for label, took in result["parts"].most_common()]
        print("\n" + markdown([f"{result['threads']} threads", "µs"], rows, 1))


if __name__ == "__main__":
    main()
