"""`pymoe bench`: speed by llama-bench's method, alone or alternating with other engines."""

import argparse
import math
import re
from collections.abc import Callable
from itertools import product
from typing import Any

from pymoe.benchmark.comparison import OURS, compare
from pymoe.benchmark.peers import Peer
from pymoe.benchmark.plan import Case, Plan
from pymoe.benchmark.profile import profile
from pymoe.benchmark.tables import csv_table, profile_table, speed_table
from pymoe.benchmark.timing import Stopwatch
from pymoe.cli.console import note, print_json, progress_bar
from pymoe.cli.options import add_model_argument, add_running_arguments, chosen_schedule, open_engine
from pymoe.errors import InputError
from pymoe.schedules.syntax import format_counts
from pymoe.session import check_fit
from pymoe.system import default_threads

PEER_ROUNDS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, flags=True, several=True)
    lists = parser.add_argument_group("tests", "Each takes a list such as 128,512, and may be repeated.")
    for short, long, least, what in (
        ("-p", "--n-prompt", 0, "tokens of prefill, or 0 for none (default: 512)"),
        ("-n", "--n-gen", 0, "tokens of decode, or 0 for none (default: 128)"),
        ("-d", "--n-depth", 0, "tokens already in the context (default: 0)"),
        ("-t", "--threads", 1, "threads (default: one for each usable core)"),
    ):
        lists.add_argument(short, long, type=_counts(least), action="extend", metavar="N", help=what)
    parser.add_argument("-r", "--repetitions", type=int, default=3, metavar="N", help="in each round (default: 3)")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar='"PATH FLAGS"',
        help="a llama-bench to alternate with; repeatable",
    )
    parser.add_argument("--rounds", type=int, metavar="N", help=f"turns for each engine (default: {PEER_ROUNDS} or 1)")
    parser.add_argument("--profile", action="store_true", help="also show the time of each operation")
    parser.add_argument("-o", "--output", choices=("md", "json", "jsonl", "csv"), default="md", help="(default: md)")
    parser.add_argument("--json", action="store_const", dest="output", const="json", help="the same as -o json")
    schedules = "--expert-layers", "--layer-expert-count", "-lec"
    parser.add_argument(*schedules, dest="schedules", action="append", metavar="SPEC", help="a schedule; repeatable")
    add_running_arguments(parser, skip=("-t", "--expert-layers"))


def run(args: argparse.Namespace) -> None:
    rows = []
    for model, schedule in product(args.models, args.schedules or [None]):
        args.model, args.expert_layers = model, schedule
        rows += _measure(args)
    if args.output.startswith("json"):
        for value in [rows] if args.output == "json" else rows:
            print_json(value)
        return
    print(speed_table(rows) if args.output == "md" else csv_table(rows))
    show: Callable[[str], None] = print if args.output == "md" else note
    for row in rows:
        if "profile" in row:
            show(f"\n{profile_table(row)}")
    names = ", ".join(dict.fromkeys(row["model_filename"] for row in rows))
    note(f"{names} on {rows[0]['cpu_info']}, with {rows[0]['isa']} kernels")


def _measure(args: argparse.Namespace) -> list[dict[str, Any]]:
    plan, peers = _plan(args), [Peer(command) for command in dict.fromkeys(args.peer)]
    rounds = (PEER_ROUNDS if peers else 1) if args.rounds is None else args.rounds
    for name, count in ("repetitions", plan.repetitions), ("rounds", rounds):
        if count < 1:
            raise InputError(f"the number of {name} is {count}; expected at least 1")
    for peer in peers:
        peer.check(plan)
    engines = {threads: open_engine(args, threads) for threads in plan.threads}
    engine = engines[plan.threads[0]]
    schedule = chosen_schedule(args, engine)
    watches = {threads: Stopwatch(each, schedule) for threads, each in engines.items()}
    if args.ctx_size:  # as in llama-bench, the model's own length is no limit
        check_fit(max(case.positions.stop for case in plan), engine.context_size(args.ctx_size))
    if peers and schedule != engine.file_schedule:
        note("note: the peers run the file's own routing, not this schedule")

    with progress_bar("bench", rounds * len(list(plan)) * (1 + len(peers)), "test") as advance:
        rows = compare(watches, peers, plan, rounds, advance)
    settings = {
        "type_k": args.cache_type_k,
        "type_v": args.cache_type_v,
        "expert_layers": format_counts(schedule, engine.graph.mixtures),
        "expert_floor": max(schedule.floors.values(), default=0),
        "expert_rescale": schedule.rescale,
        "memory_budget": engine.placement.reads.budget if engine.placement.reads else None,
        "prefer_resident": args.prefer_resident,
        "repack": bool(engine.placement.copies),
        "override_kv": " ".join(args.override_kv or ()),
    }
    tensors = engine.file.tensors.values()
    for row in rows:
        row |= settings if row["engine"] == OURS else dict.fromkeys(settings)
        row |= {
            "model_size": sum(t.data.nbytes for t in tensors),
            "model_n_params": sum(math.prod(t.shape) for t in tensors),
        }
        if args.profile and row["engine"] == OURS:
            case = Case(*(row[field] for field in Case._fields))
            row["profile"] = profile(watches[case.n_threads], case, plan.repetitions)
    return rows


def _plan(args: argparse.Namespace) -> Plan:
    lists = args.n_prompt or [512], args.n_gen or [128], args.n_depth or [0], args.threads or [default_threads()]
    prompts, gens, depths, threads = (tuple(dict.fromkeys(numbers)) for numbers in lists)
    if not any(prompts + gens):
        raise InputError("-p and -n are both 0, so there is nothing to time")
    return Plan(prompts, gens, depths, threads, args.repetitions)


def _counts(least: int) -> Callable[[str], list[int]]:
    def parse(text: str) -> list[int]:
        items = text.strip().removesuffix(",").split(",")
        if not all(re.fullmatch(r"\s*[0-9]{1,7}\s*", item) and int(item) >= least for item in items):
            raise argparse.ArgumentTypeError(
                f"found {text!r:.40}; expected counts from {least} up, with commas between"
            )
        return [int(item) for item in items]

    return parse
