"""What a LoRA adapter on attention costs in decode. Its weights are random.

    python -m bench.adapter granite.gguf --rank 16

Steps with the adapter and without it take turns.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import pymoe

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from adapters import random_factors, write_adapter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("-n", "--tokens", type=int, default=128)
    args = parser.parse_args()
    factors = {
        name: (a, b / 100) for name, (a, b) in random_factors(args.model, rank=args.rank).items() if ".attn_" in name
    }
    with tempfile.TemporaryDirectory() as folder:
        adapted = pymoe.load(
            args.model, lora=write_adapter(Path(folder, "lora.gguf"), args.model, factors), repack=True
        )
    sessions, ratios = [pymoe.load(args.model, repack=True).session(), adapted.session()], []
    for token in range(100, 100 + args.tokens):
        seconds = []
        for session in sessions:
            start = time.perf_counter()
            session.eval([token])
            seconds.append(time.perf_counter() - start)
        ratios.append(seconds[1] / seconds[0])
    print(f"rank {args.rank} on attention: a step takes {statistics.median(ratios) - 1:+.1%}")


if __name__ == "__main__":
    main()
