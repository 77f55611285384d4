"""Figures for shared experts: `mpiexec -n 2 python -m bench.ranks MODEL`.

The time of one exchange, what each rank holds, the speed of one thread a rank in turns with one thread alone, and an
estimate for Beam.
"""

import argparse
import statistics
import time

import numpy as np

import pymoe
from pymoe.benchmark.plan import Case
from pymoe.benchmark.timing import Stopwatch
from pymoe.placement.mpi.group import Group
from pymoe.placement.mpi.shares import portions

DECODE, PREFILL = (
    Case(n_prompt=0, n_gen=16, n_depth=0, n_threads=1),
    Case(n_prompt=128, n_gen=0, n_depth=0, n_threads=1),
)

# Beam-1.0-501B-A23B at Q4_K's 4.5 bits a weight.
WIDTH, EXPERT_WIDTH, EXPERTS, PICKS, MOE_LAYERS, BLOCK, BYTES = 5120, 2560, 256, 8, 49, 256, 4.5 / 8
HEAD = 151936 * WIDTH
UNSHARED = 52 * WIDTH * 128 * (3 * 48 + 2 * 8) + 3 * 3 * WIDTH * 20480  # attention, and three dense layers
ROUTER_BYTES = MOE_LAYERS * EXPERTS * WIDTH * 4


def exchange_seconds(group: Group, tokens: int, width: int, repetitions: int) -> float:
    (total, *parts), seconds = np.ones((1 + group.size, tokens, width), np.float32), []
    for _ in range(repetitions):
        start = time.perf_counter()
        group.add_up(parts, total)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def beam(machines: int, exchange: float, args: argparse.Namespace) -> str:
    """A layer lasts as long as its busiest rank. Each rank sends its sum to every other through one link."""
    widths = np.zeros((machines, EXPERTS))
    for rank in range(machines):
        for width, starts in portions(EXPERT_WIDTH, BLOCK, EXPERTS, rank, machines):
            widths[rank, list(starts)] += width
    picks = np.random.default_rng(0).random((4096, EXPERTS)).argsort(axis=1)[:, :PICKS]
    busiest = widths[:, picks].sum(axis=2).max(axis=0).mean()
    unshared = (UNSHARED + HEAD / machines) * BYTES + ROUTER_BYTES
    held, read = (unshared + MOE_LAYERS * 3 * WIDTH * width * BYTES for width in (widths[0].sum(), busiest))
    link = args.link_gbits * 1e9 / 8
    talking = (machines - 1) * MOE_LAYERS * (exchange + 4 * WIDTH / link) + MOE_LAYERS * args.latency_us / 1e6
    talking = talking + 4 * HEAD / WIDTH / link if machines > 1 else 0
    speed = 1 / (read / (args.memory_gbytes * 1e9) + talking)
    return (
        f"{machines} | holds {held / 1e9:.0f} GB | reads {read / 1e9:.1f} GB | {talking * 1e3:.1f} ms | {speed:.1f} t/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--memory-gbytes", type=float, default=80, help="each machine's read bandwidth, in GB/s")
    parser.add_argument("--link-gbits", type=float, default=10)
    parser.add_argument("--latency-us", type=float, default=50)
    args, group = parser.parse_args(), Group(print)
    one, many = exchange_seconds(group, 1, WIDTH, 2000), exchange_seconds(group, 512, WIDTH, 20)
    model = pymoe.load(args.model, threads=1, distributed=True)
    print(f"exchange at width {WIDTH}: {one * 1e6:.1f} us for a token, {many * 1e3:.1f} ms for 512")
    whole = pymoe.load(args.model, threads=1)
    print(f"weights: {whole.engine.store.weight_bytes >> 20} MiB alone, {model.engine.store.weight_bytes >> 20} a rank")
    alone, shared = (Stopwatch(each.engine, each.schedule) for each in (whole, model))
    for watch in alone, shared:
        watch.warm_up(DECODE)
    for case, rounds in (DECODE, args.rounds), (PREFILL, 3):
        seconds = np.array([[watch.seconds(case) for watch in (alone, shared)] for _ in range(rounds)])
        speeds, ratios = case.tokens / np.median(seconds, axis=0), seconds[:, 0] / seconds[:, 1]
        print(
            f"{'prefill' if case.n_prompt else 'decode'}: {speeds[0]:.1f} t/s alone, {speeds[1]:.1f} shared; "
            f"median ratio {np.median(ratios):.2f}, from {ratios.min():.2f} to {ratios.max():.2f}"
        )
    print("estimate for Beam: machines | memory each | bytes a token each | exchanges | decode")
    print(*(beam(machines, one / max(group.size - 1, 1), args) for machines in (1, 4, 8)), sep="\n")


if __name__ == "__main__":
    main()
