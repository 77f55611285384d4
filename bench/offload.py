"""Figures for a memory budget: `python -m bench.offload speed|quality MODEL --budget 1500M`.

`speed` drops the file from the page cache before each run, so give it a copy that nothing else is using. Run it under
a memory cap: without one, the page cache keeps every expert that it has read.
"""

import argparse
import hashlib
import multiprocessing
import os
import random
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import pymoe
from pymoe.engine.engine import Engine
from pymoe.placement.disk.division import Footprint
from pymoe.placement.disk.forecast import disk_speed

WAYS = ("budget", "page cache")


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def time_one(way: str, args: argparse.Namespace) -> str:
    model = pymoe.load(args.model, threads=args.threads, memory_budget=args.budget if way == WAYS[0] else "off")
    ids, digest, cells = random.Random(0).choices(range(model.vocab_size), k=args.n + args.p), hashlib.sha256(), [way]
    model.session().eval(ids[:1])
    for steps in ([[token] for token in ids[: args.n]], [ids[args.n :]]):
        if tokens := sum(map(len, steps)):
            session, before, start = model.session(), disk_bytes(), time.perf_counter()
            for step in steps:
                digest.update(session.eval(step).data)
            seconds, read = time.perf_counter() - start, disk_bytes() - before
            cells.append(
                f"{tokens / seconds:.1f} tokens/s, {read / tokens / 1e6:.0f} MB each, {read / seconds / 1e9:.2f} GB/s"
            )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return " | ".join([*cells, f"peak {peak} MiB", f"logits {digest.hexdigest()[:8]}"])


def speed(args: argparse.Namespace) -> None:
    engine = Engine(args.model)
    print(f"disk: {disk_speed(Footprint(engine.file, engine.graph), 1 << 30) / 1e9:.2f} GB/s")
    del engine
    for way in args.ways * args.rounds:
        evict(args.model)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(time_one, way, args).result(), flush=True)


def quality(args: argparse.Namespace) -> None:
    """Decodes a text token by token, since the preference applies to short steps only."""
    from scipy.special import log_softmax  # not in the processes whose memory is measured

    mapped = pymoe.load(args.model, threads=args.threads, memory_budget="off")
    ids = mapped.tokenize(args.file.read_text()[: 16 * args.n])[: args.n]
    exact = log_softmax(mapped.logits(ids), axis=1)
    for lead in args.leads:
        model = pymoe.load(args.model, threads=args.threads, memory_budget=args.budget, prefer_resident=lead)
        session = model.session()
        found, reads = log_softmax([session.eval([token]) for token in ids], axis=1), model.expert_reads
        assert reads
        divergence, same = (np.exp(exact) * (exact - found)).sum(1).mean(), (exact.argmax(1) == found.argmax(1)).mean()
        print(
            f"lead {lead} | hits {reads.hit_rate:.1%} | {reads.bytes_read / len(ids) / 1e6:.1f} MB a token"
            f" | KL {divergence:.4f} | same top token {same:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("speed", "quality"))
    parser.add_argument("model", type=Path)
    parser.add_argument("--budget", required=True)
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-n", type=int, default=64, help="tokens to decode")
    parser.add_argument("-p", type=int, default=512, help="speed: tokens of prefill")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("-f", "--file", type=Path, help="quality: a text")
    parser.add_argument("--leads", nargs="+", type=float, default=[0, 0.1, 0.25, 0.5, 1])
    arguments = parser.parse_args()
    {"speed": speed, "quality": quality}[arguments.what](arguments)
