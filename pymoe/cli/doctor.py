"""`pymoe doctor`: this machine as pymoe sees it, and how well-known models would run on it."""

import argparse
import os
import platform
from importlib import metadata
from typing import Any

from pymoe import system
from pymoe._version import __version__
from pymoe.benchmark.bandwidth import read_bandwidth
from pymoe.benchmark.forecast import Machine, dense_tokens_per_second
from pymoe.benchmark.tables import markdown
from pymoe.cli.console import print_json, printable
from pymoe.engine.threads import workers
from pymoe.files.formats import format_named
from pymoe.kernels._kernels import supported
from pymoe.ops import isa
from pymoe.placement.choice import FITTING_SHARE
from pymoe.sources.paths import cache_folder

#: Billions of weights in all, and of those that a token meets, as their makers give them.
_MODELS = {
    "Granite 3.1 1B-A400M": (1.3, 0.43),
    "gpt-oss-20b": (21, 3.6),
    "Gemma-4 26B-A4B": (25.2, 3.8),
    "Qwen3-30B-A3B": (30.5, 3.3),
    "Qwen3.5-35B-A3B": (35, 3),
    "Llama 4 Scout": (109, 17),
    "gpt-oss-120b": (117, 5.1),
    "DeepSeek V3": (671, 37),
}
#: Q4_K_M's mean, and the tokens of a prompt's step that share an expert.
_BYTES_PER_WEIGHT, _SHARING = 4.9 / 8, 32
_PACKAGES = ("numpy", "gguf", "tokenizers", "llguidance", "pillow", "starlette", "mpi4py", "torch", "transformers")
#: These hold no secrets, so a report can be shared.
_VARIABLES = ("PYMOE_ISA", "PYMOE_CACHE")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-t", "--threads", type=int, metavar="N", help="threads (default: one for each usable core)")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")


def run(args: argparse.Namespace) -> None:
    facts = _facts(workers(args.threads).count)
    if args.json:
        print_json(facts)
        return
    lines = {
        "pymoe": f"{facts['version']}, on Python {facts['python']} and {facts['system']}",
        "CPU": f"{facts['cpu']}; {facts['usable_cpus']} usable, in {facts['numa_nodes']} NUMA node(s)",
        "kernels": f"{facts['kernels']} (this CPU can run {', '.join(facts['supported_kernels'])})",
        "threads": facts["threads"],
        "memory": f"{facts['available_bytes'] / 1e9:.1f} GB available",
        "bandwidth": f"{facts['bytes_per_second'] / 1e9:.1f} GB/s",
        "cache": facts["cache"],
        "packages": ", ".join(map(" ".join, facts["packages"].items())),
    }
    for label, text in (lines | facts["variables"]).items():
        print(printable(f"{label:<13}{text}"))
    rows = [
        [row["name"], f"{row['bytes'] / 1e9:.1f}", "yes" if row["fits"] else "no"]
        + [f"{row[field]:,.0f}" if row["fits"] else "" for field in ("tokens_per_second", "prefill_tokens_per_second")]
        for row in facts["models"]
    ]
    print("\nEstimates for Q4_K_M files and a short context. What does not fit runs from the disk, far more slowly.\n")
    print(markdown(["model", "GB", "fits", "decode tokens/s", "prefill tokens/s"], rows))


def _facts(threads: int) -> dict[str, Any]:
    available, machine, format = system.available_memory(), Machine(threads, packs=True), format_named("Q4_K")
    installed = {each.name.lower(): each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
    models = [
        {
            "name": name,
            "bytes": (size := round(total * 1e9 * _BYTES_PER_WEIGHT)),
            "fits": size < FITTING_SHARE * available,
            "tokens_per_second": dense_tokens_per_second(active * 1e9, format, 1, machine),
            "prefill_tokens_per_second": dense_tokens_per_second(active * 1e9, format, _SHARING, machine),
        }
        for name, (total, active) in _MODELS.items()
    ]
    return {
        "version": __version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "cpu": system.cpu_name(),
        "usable_cpus": system.cpu_limit(),
        "numa_nodes": len(system.numa_nodes()) or 1,
        "kernels": isa(),
        "supported_kernels": list(supported()),
        "threads": threads,
        "available_bytes": available,
        "bytes_per_second": read_bandwidth(threads),
        "cache": str(cache_folder()),
        "packages": installed,
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "models": models,
    }
