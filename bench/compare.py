"""Time pymoe against other engines, and write the table and the chart of docs/performance.md.

    python bench/compare.py --model Granite=granite.gguf --peer "llama.cpp=llama-bench --repack 0,1 -fa 0,1"

Each run replaces the results that it measures again and keeps the others, so rows can be run one at a time. With no
model, it only draws what is stored.
"""

import argparse
import json
import math
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from pymoe.benchmark.comparison import OURS
from pymoe.benchmark.tables import DERIVED, figure, markdown
from pymoe.files.atomic import write_whole
from pymoe.system import cpu_limit, default_threads

ROOT = Path(__file__).resolve().parent.parent
VERSION = 1
ROWS = ("basic", "depth", "avx2", "formats", "threads")
START, END = "<!-- comparison: start -->", "<!-- comparison: end -->"
#: Threads for each core in the test of a crowded machine.
CROWDING = 4

Result = dict[str, Any]


class Named(NamedTuple):
    name: str
    value: str


def named(text: str) -> Named:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"found {text!r}; expected a name, = and a path")
    return Named(name, value.strip())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, what in {
        "--model": "a model for every row but `formats`",
        "--format-model": "a model for the row `formats`",
        "--peer": "a llama-bench and its flags; give a name again for another setting, and the fastest counts",
        "--avx2-peer": "the same for the row `avx2`: one built for AVX2 alone",
    }.items():
        parser.add_argument(flag, type=named, action="append", default=[], metavar="NAME=PATH", help=what)
    parser.add_argument("--rows", nargs="+", choices=ROWS, help="default: all for which models and peers are given")
    for flags, default in {
        ("-p", "--n-prompt"): 512,
        ("-n", "--n-gen"): 128,
        ("-d", "--n-depth"): 8192,
        ("-t", "--threads"): default_threads(),
        ("-r", "--repetitions"): 2,
        ("--rounds",): 3,
    }.items():
        parser.add_argument(*flags, type=int, default=default, metavar="N", help="default: %(default)s")
    parser.add_argument("--results", type=Path, default=ROOT / "bench/results.json")
    parser.add_argument("--page", type=Path, default=ROOT / "docs/performance.md", help="the chart goes beside it")
    return parser.parse_args()


def bench(args: argparse.Namespace, model: Named, flags: list[str], isa: str | None = None) -> list[Result]:
    command = [sys.executable, "-m", "pymoe", "bench", model.value, "--json", *flags]
    command += map(str, ["-p", args.n_prompt, "-n", args.n_gen, "-r", args.repetitions, "--rounds", args.rounds])
    environment = os.environ | ({"PYMOE_ISA": isa} if isa else {})
    finished = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=False)
    if finished.returncode:
        sys.exit(finished.returncode)
    return json.loads(finished.stdout)


def against_peers(args: argparse.Namespace, row: str, model: Named, peers: list[Named]) -> Iterator[Result]:
    flags = [f"--peer={peer.value}" for peer in peers]
    flags += ["-t", str(args.threads), "-d", str(args.n_depth if row == "depth" else 0)]
    measured = bench(args, model, flags, "avx2" if row == "avx2" else None)
    for ours in (entry for entry in measured if entry["engine"] == OURS):
        theirs = {entry["engine"]: entry for entry in measured if entry["test"] == ours["test"]}
        best = {}
        # The last of a name stays: its fastest setting, or one whose speed could not be told.
        for peer in sorted(peers, key=lambda peer: theirs[peer.value]["median_ts"] or math.inf):
            setting = "" if os.path.isfile(peer.value) else shlex.join(shlex.split(peer.value)[1:])
            best[peer.name] = _speed(theirs[peer.value]) | {"flags": setting}
        yield _result(row, model, ours) | {"peers": best, "ratio": ours["ratio"]}


def against_ourselves(args: argparse.Namespace, model: Named) -> Iterator[Result]:
    crowded = CROWDING * cpu_limit()
    measured = bench(args, model, ["-t", f"1,{args.threads},{crowded}"])
    by_case = {(entry["n_threads"], entry["test"]): entry for entry in measured}
    for threads, base_threads in (args.threads, 1), (crowded, args.threads):
        for ours in (entry for entry in measured if entry["n_threads"] == threads != base_threads):
            base = by_case[base_threads, ours["test"]]
            ratio = ours["median_ts"] / base["median_ts"]
            yield _result("threads", model, ours) | {"base": _speed(base) | {"n_threads": base_threads}, "ratio": ratio}


def _speed(entry: Result) -> Result:
    return {field: entry[field] for field in ("median_ts", "samples_ts", "derived")}


def _result(row: str, model: Named, ours: Result) -> Result:
    fields = "test", "n_threads", "cpu_info", "isa", "bandwidth_share", "read_bandwidth", "repack"
    return {"row": row, "model": model.name} | {field: ours[field] for field in fields} | _speed(ours)


def measure(args: argparse.Namespace) -> Iterator[list[Result]]:
    for row in args.rows or ROWS:
        models = args.format_model if row == "formats" else args.model
        peers = args.avx2_peer if row == "avx2" else args.peer
        if not models or not (peers or row == "threads"):
            if args.rows:
                sys.exit(f"the row {row} lacks a {'peer' if models else 'model'}; see --help")
            continue
        for model in models:
            print(f"{row}: {model.name}", file=sys.stderr)
            yield list(against_ourselves(args, model) if row == "threads" else against_peers(args, row, model, peers))


def merged(stored: list[Result], fresh: list[Result]) -> list[Result]:
    by_key = {(entry["row"], entry["model"], describe(entry), entry["n_threads"]): entry for entry in stored + fresh}
    return sorted(by_key.values(), key=lambda entry: ROWS.index(entry["row"]))


def describe(result: Result) -> str:
    test = result["test"].replace("pp", "Prefill ").replace("tg", "Decode ").replace("@ d", "after ")
    return test + ", AVX2" * (result["row"] == "avx2")


def peer_table(results: list[Result]) -> str:
    names = sorted({name for result in results for name in result["peers"]})

    def cell(peer: Result | None) -> str:
        return figure(peer["median_ts"] or math.nan, ",.1f") + " \\*" * peer["derived"] if peer else ""

    body = [
        [
            result["model"],
            describe(result),
            str(result["n_threads"]),
            cell(result),
            *(cell(result["peers"].get(name)) for name in names),
            figure(result["ratio"] or math.nan, ".2f"),
            figure(result["bandwidth_share"], ".0%"),
        ]
        for result in results
    ]
    table = markdown(["Model", "Test", "Threads", OURS, *names, "Ratio", "Of read bandwidth"], body, 2)
    is_derived = any(peer["derived"] for result in results for peer in result["peers"].values())
    return table + f"\n\n{DERIVED}" * is_derived


def thread_table(results: list[Result]) -> str:
    body = [
        [
            result["model"],
            describe(result),
            f"{result['n_threads']} against {result['base']['n_threads']}",
            f"{result['median_ts']:,.1f} against {result['base']['median_ts']:,.1f}",
            f"{result['ratio']:.2f}",
        ]
        for result in results
    ]
    return markdown(["Model", "Test", "Threads", "Tokens a second", "Ratio"], body, 2)


def draw(results: list[Result], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    chart = Figure(figsize=(8, 1 + 0.28 * len(results)), layout="constrained")
    axes, ratios = chart.subplots(), [result["ratio"] for result in results]
    colours = ["#2a6fb0" if result["test"].startswith("pp") else "#d9822b" for result in results]
    axes.bar_label(axes.barh(range(len(results)), ratios, color=colours), fmt="%.2f", padding=3)
    labels = [f"{result['model']}: {describe(result)}" for result in results]
    axes.set_yticks(range(len(results)), labels, parse_math=False)
    axes.axvline(1, color="black", linewidth=1, zorder=0)
    axes.set(xlabel="pymoe's speed over the fastest peer's", ylim=(len(results) - 0.4, -0.6))
    axes.set_xlim(0, 1.12 * max(1, *ratios))
    axes.spines[["top", "right"]].set_visible(False)
    # With a fixed salt and no date, the same results give the same file.
    with rc_context({"svg.hashsalt": OURS, "svg.fonttype": "none"}), write_whole(path) as file:
        chart.savefig(file, format="svg", metadata={"Date": None})


def publish(results: list[Result], page: Path) -> str:
    """Rewrite what stands between the page's markers, and return it."""
    with_peers = [result for result in results if "peers" in result]
    alone = [result for result in results if "base" in result]
    parts = [f"Median tokens a second on {' and '.join(sorted({result['cpu_info'] for result in results}))}."]
    if with_peers:
        parts.append(peer_table(with_peers))
    if drawn := [result for result in with_peers if result["ratio"]]:
        draw(drawn, page.with_suffix(".svg"))
        parts.append(f"![The ratios of the table as bars]({page.with_suffix('.svg').name})")
    if alone:
        parts.append(thread_table(alone))
    section = "\n\n".join([START, *parts, END])
    old = page.read_text("utf-8") if page.exists() else "# Performance\n"
    new, found = re.subn(f"{START}.*?{END}", lambda _: section, old, count=1, flags=re.DOTALL)
    with write_whole(page) as file:
        file.write((new if found else f"{old}\n{section}\n").encode())
    return "\n\n".join(parts)


def main() -> None:
    args = parse_arguments()
    if not find_spec("matplotlib"):
        sys.exit("the chart needs matplotlib: pip install 'pymoe-runtime[plot]'")
    stored: Result = (
        json.loads(args.results.read_bytes()) if args.results.exists() else {"version": VERSION, "results": []}
    )
    if stored.get("version") != VERSION:
        sys.exit(f"{args.results} has version {stored.get('version')}; expected {VERSION}")
    results = stored["results"]
    for fresh in measure(args):
        results = merged(results, fresh)
        lines = ",\n".join(map(json.dumps, results))
        with write_whole(args.results) as file:
            file.write(f'{{"version": {VERSION}, "results": [\n{lines}\n]}}\n'.encode())
    if not results:
        sys.exit(f"there are no results in {args.results}, and no model to measure; see --help")
    print(publish(results, args.page))


if __name__ == "__main__":
    main()
