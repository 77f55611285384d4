"""Count the instructions that the matrix kernels execute for each weight, on AVX2 and on each kind of NEON.

    python -m bench.instructions [--format Q4_K ...]

The kernels are compiled with gcc and setup.py's flags, and qemu logs every instruction of a product with 32 x 2048
weights. This needs x86-64 Linux, the test extra, and Debian's gcc-aarch64-linux-gnu and qemu-user.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np
import pytest

from pymoe import ops
from pymoe.files.formats import format_named

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "ports"))
from emulation import NEON_CPUS, Guest
from toolchains import build_guest

CPUS = {"x86_64": {"avx2": "Haswell"}, "aarch64": NEON_CPUS}
FORMATS = ["Q4_0", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ3_S", "IQ2_XS", "MXFP4"]
ROWS, COLUMNS = 32, 2048
TILE_TOKENS = 12  # whole tiles, whether those have 4 tokens or 6


def count(log: TextIO, name: str, tokens: int, functions: tuple[str, ...]) -> float:
    """Instructions for each weight and token, in the functions whose names start so. No branch depends on the data."""
    weights = np.zeros((ROWS, format_named(name).row_bytes(COLUMNS)), np.uint8)
    log.read()
    ops.mul_mat(weights, name, np.ones((tokens, COLUMNS)), threads=1)
    executed = sum(line.rpartition(" ")[2].startswith(functions) for line in log)
    if not executed:
        sys.exit(f"qemu's log has no function named {' or '.join(functions)}...")
    return executed / (ROWS * COLUMNS * tokens)


def columns(formats: Sequence[str], folder: Path) -> Iterator[tuple[str, list[str]]]:
    for machine, cpus in CPUS.items():
        (folder / machine).mkdir()
        # A tile that only one format uses must stay a function, to be told from the unpacking in the log.
        program = build_guest(
            [f"{machine}-linux-gnu-gcc", "-fno-inline-functions-called-once"], machine, cpus, folder / machine
        )
        usage = subprocess.run([f"qemu-{machine}", "-h"], capture_output=True, text=True).stdout
        stepping = "-one-insn-per-tb" if "-one-insn-per-tb" in usage else "-singlestep"
        for isa, cpu in cpus.items():
            path = folder / "log"
            guest = Guest(f"qemu-{machine}", "-cpu", cpu, stepping, "-d", "exec,nochain", "-D", path, program)
            with path.open() as log, pytest.MonkeyPatch.context() as patch:
                guest.take_over(patch)
                alone = [count(log, name, 1, (f"multiply_stored_{name.lower()}",)) for name in formats]
                tiled = [count(log, name, TILE_TOKENS, ("tile_",)) for name in formats]
            guest.close()
            yield isa, [f"{one:.2f} / {many:.3f}" for one, many in zip(alone, tiled, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", nargs="+", default=FORMATS, help="integer formats")
    formats = parser.parse_args().format
    with tempfile.TemporaryDirectory() as folder:
        table = dict(columns(formats, Path(folder)))
    print("| Format |", " | ".join(f"`{isa}`" for isa in table), "|")
    print("|---" * (1 + len(table)) + "|")
    for row in zip(formats, *table.values(), strict=True):
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
