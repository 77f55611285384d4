"""Time the matrix kernels of every format and instruction set, against this machine's limits.

    python -m bench.kernels [--isa avx2 ...] [--format Q4_K ...] [--threads 1] [--mapped] [--json]

A step multiplies eight experts of 768 x 2048 that no cache holds, by 1, 4 or 32 tokens each. A figure is the best of
three bursts of steps. Weights are packed where the CPU has a packed layout, unless `--mapped` is given. The
multiply-add peak is that of bytes, and measuring it needs a C compiler.
"""

import argparse
import ctypes
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from pymoe import system
from pymoe.benchmark.bandwidth import read_bandwidth
from pymoe.engine.fetching import choose_fetching
from pymoe.engine.program import Program, bare_step
from pymoe.engine.store import Held, Store
from pymoe.engine.threads import Workers, workers
from pymoe.files.formats import FORMATS, Format
from pymoe.graph.functions import picked_matmul
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Graph
from pymoe.kernels import isa as kernels
from pymoe.kernels._kernels import PACKED, Kernels, supported

EXPERTS, ROWS, COLUMNS = 8, 768, 2048
TOKENS = (1, 2, 4, 32)
POOL_BYTES = 768 << 20
BURSTS, BURST_SECONDS = 3, 0.03
# What turns a build for this very CPU into one for a lesser instruction set.
PEAK_FLAGS = {
    "scalar": ["-DPM_PORTABLE"],
    "avx2": ["-march=native", "-mno-avx512f"],
    "avx2_vnni": ["-march=native", "-mno-avx512f", "-DPM_AVX_VNNI"],
    "avx512": ["-march=native", "-mno-avx512vnni"],
    "neon": ["-march=armv8-a"],
    "neon_dot": ["-march=armv8.2-a+dotprod"],
    "neon_i8mm": ["-march=armv8.2-a+dotprod+i8mm"],
}


class Pool:
    """Random bytes that serve as weights of any format, handed out in rotation so that they are always cold."""

    def __init__(self) -> None:
        self.bytes = system.reserve(POOL_BYTES)
        self.bytes.reshape(-1, 1 << 20)[:] = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)
        self._position = 0

    def stack(self, size: int) -> np.ndarray:
        """[experts, rows, row bytes], for experts of that many bytes."""
        return self.bytes[: POOL_BYTES // size * size].reshape(POOL_BYTES // size, ROWS, -1)

    def next_picks(self, stack: np.ndarray) -> np.ndarray:
        first = -(-self._position // stack[0].nbytes)
        first = first if first + EXPERTS <= len(stack) else 0
        self._position = (first + EXPERTS) * stack[0].nbytes
        return np.arange(first, first + EXPERTS)


def burst(pool: Pool, table: Kernels, format: Format, tokens: int, threads: Workers, packs: bool) -> float:
    """Multiply-adds a second, with the quantising of activations and the writing of results."""
    packed_bytes = packs * table.packed_bytes(format.id, ROWS, COLUMNS)
    stack, graph, store = pool.stack(packed_bytes or ROWS * format.row_bytes(COLUMNS)), Graph(), Store(threads)
    matrix = Matrix("weights", format, stack[:, :, : format.row_bytes(COLUMNS)])
    if packed_bytes:
        store.put(matrix, Held(matrix.addresses[None], format.id + PACKED, stack.strides[1]))
    source, routing = graph.input(COLUMNS), graph.input(0, "routing")
    result = picked_matmul(matrix, source, routing, EXPERTS)
    program = Program(result, table, threads, capacity=tokens, max_k=EXPERTS, store=store)
    program.floats(source, tokens)[:, 0] = np.random.default_rng(0).standard_normal((tokens, COLUMNS))
    counts, ids, _ = program.routing(routing.op, tokens)
    out = np.ones((tokens, EXPERTS, ROWS), np.float32)
    step = bare_step(tokens, out)
    steps, seconds = 0, 0.0
    while seconds < BURST_SECONDS:
        counts[:], ids[:] = EXPERTS, pool.next_picks(stack)
        start = time.perf_counter()
        program.run(step)
        steps, seconds = steps + 1, seconds + time.perf_counter() - start
    return steps * tokens * EXPERTS * ROWS * COLUMNS / seconds


def peak(isa: str, threads: int) -> float | None:
    """Multiply-adds a second in registers, or None if peak.c does not compile."""
    here = Path(__file__).resolve().parent
    with tempfile.TemporaryDirectory() as folder:
        library = os.path.join(folder, "peak.so")
        flags = ["-O3", "-shared", "-fPIC", f"-I{here.parent / 'csrc'}", *PEAK_FLAGS.get(isa, ["-march=native"])]
        try:
            subprocess.run(
                [*shlex.split(os.environ.get("CC", "cc")), *flags, here / "peak.c", "-o", library], check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"no peak for {isa}: {error}", file=sys.stderr)
            return None
        multiply_add = ctypes.CDLL(library).multiply_add
    multiply_add.argtypes, multiply_add.restype = [ctypes.c_long], ctypes.c_double
    rates = []
    with ThreadPoolExecutor(threads) as executor:
        for _ in range(3 * BURSTS):
            start = time.perf_counter()
            rates.append(sum(executor.map(multiply_add, [5_000_000] * threads)) / (time.perf_counter() - start))
    return max(rates)


def measure(isas: list[str], formats: list[Format], threads: Workers, packs: bool) -> dict[str, Any]:
    bandwidth, pool = read_bandwidth(threads.count), Pool()
    best = dict.fromkeys(product(isas, formats, TOKENS), 0.0)
    tables = {isa: Kernels(isa) for isa in isas}
    for table in tables.values():
        choose_fetching([pool.bytes], table, threads)
    for _ in range(BURSTS):
        for (isa, format, tokens), rate in best.items():
            best[isa, format, tokens] = max(rate, burst(pool, tables[isa], format, tokens, threads, packs))
    return {
        "version": 1,
        "cpu": system.cpu_name(),
        "threads": threads.count,
        "read_bytes_per_second": bandwidth,
        "peak_multiply_adds_per_second": {isa: peak(isa, threads.count) for isa in isas},
        "kernels": [
            {
                "isa": isa,
                "format": format.name,
                "bytes_per_second": best[isa, format, 1] * format.block_bytes / format.block,
                "multiply_adds_per_second": {str(tokens): best[isa, format, tokens] for tokens in TOKENS},
            }
            for isa, format in product(isas, formats)
        ],
    }


def markdown(results: dict[str, Any]) -> str:
    def cell(rate: float, limit: float | None) -> str:
        return f"{rate / 1e9:.1f}" + (f" ({rate / limit:.0%})" if limit else "")

    bandwidth = results["read_bytes_per_second"]
    lines = [f"{results['cpu']}; threads: {results['threads']}; a bare read: {cell(bandwidth, None)} GB/s."]
    for isa, limit in results["peak_multiply_adds_per_second"].items():
        title = f"`{isa}`" + (f", peak {limit / 1e9:.0f} GMAC/s" if limit else "")
        lines += ["", f"| {title} | GB/s, 1 token | GMAC/s, 1 token | 2 tokens | 4 | 32 |", "|---|--:|--:|--:|--:|--:|"]
        for row in (row for row in results["kernels"] if row["isa"] == isa):
            rates = (cell(rate, limit) for rate in row["multiply_adds_per_second"].values())
            lines.append(f"| {' | '.join([row['format'], cell(row['bytes_per_second'], bandwidth), *rates])} |")
    return "\n".join(lines)


def main() -> None:
    formats = {format.name: format for format in FORMATS.values() if kernels.has_kernels(format)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--isa", nargs="+", choices=supported(), default=supported()[::-1])
    parser.add_argument("--format", nargs="+", type=str.upper, choices=formats, default=formats, metavar="FORMAT")
    parser.add_argument("--threads", type=int, choices=range(1, system.cpu_limit() + 1), default=1, metavar="N")
    parser.add_argument("--mapped", action="store_true", help="multiply the file's own layout")
    parser.add_argument("--json", action="store_true", help="print JSON instead of Markdown")
    args = parser.parse_args()
    results = measure(args.isa, [formats[name] for name in args.format], workers(args.threads), not args.mapped)
    print(json.dumps(results, indent=2) if args.json else markdown(results))


if __name__ == "__main__":
    main()
