"""`pymoe bench`: speed by llama-bench's method, alone or alternating with other engines."""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from pymoe.benchmark.comparison import OURS, Comparison
from pymoe.benchmark.peers import Peer
from pymoe.benchmark.plan import Case, Plan
from pymoe.benchmark.profile import profile
from pymoe.benchmark.replies import TASKS
from pymoe.benchmark.tables import csv_table, profile_table, speed_table
from pymoe.cli.console import note, print_json, printable, progress_bar, text_argument
from pymoe.cli.options import add_model_argument, add_running_arguments, open_model, routing_of
from pymoe.engine.layout import CACHE_TYPES
from pymoe.errors import InputError, PymoeError
from pymoe.generation.drafts.sources import MODES
from pymoe.model import Model
from pymoe.schedules.syntax import format_counts
from pymoe.session import check_fit
from pymoe.system import default_threads

Row = dict[str, Any]
PEER_ROUNDS = 3
_REPACK = {"0": False, "off": False, "1": True, "on": True, "auto": "auto"}
#: The settings that hold a list here, and one value in other commands. The model is opened for each combination.
_SWEPT = ["expert_layers", "expert_floor", "expert_rescale", "memory_budget", "prefer_resident", "repack"]
_SWEPT += ["cache_type_k", "cache_type_v", "threads"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, flags=True, several=True)
    lists = parser.add_argument_group("tests and settings", "Each takes a list such as 128,512, and may be repeated.")
    counts, positive = _counts(0), _counts(1)
    numbers, types = _listed(float, "numbers"), _among(CACHE_TYPES)
    for flags, parse, metavar, what in (
        ("-p --n-prompt", counts, "N", "tokens of prefill, or 0 for none (default: 512)"),
        ("-n --n-gen", counts, "N", "tokens of decode, or 0 for none (default: 128)"),
        ("-d --n-depth", counts, "N", "tokens already in the context (default: 0)"),
        ("-np --parallel -npl", positive, "N", "sequences that are decoded together (default: 1)"),
        ("--draft", _among(MODES), "MODE", f"also time replies with drafts from these: {', '.join(MODES)}"),
        ("-t --threads", positive, "N", "threads (default: one for each usable core)"),
        ("-ctk --cache-type-k", types, "TYPE", f"how keys are cached: {', '.join(CACHE_TYPES)}"),
        ("-ctv --cache-type-v", types, "TYPE", "how values are cached"),
        ("--expert-floor", numbers, "W", "drop a token's picks whose weight is below W"),
        ("--memory-budget", _listed(str, "sizes"), "SIZE", "read experts from the disk, to stay within this; or off"),
        ("--prefer-resident", numbers, "LEAD", "under a budget, favour the experts that are in memory"),
    ):
        lists.add_argument(*flags.split(), type=parse, action="extend", metavar=metavar, help=what)
    packing = "--repack", "-rtr", "--run-time-repack"
    lists.add_argument(*packing, action=_Repacks, nargs="?", metavar="0|1|auto", help="pack the weights for this CPU")
    lists.add_argument("--no-repack", "-nr", dest="repack", action="append_const", const=False, help="--repack 0")

    add = parser.add_argument_group("schedules", "Each may be repeated, or given with its opposite.").add_argument
    add("--expert-layers", "--layer-expert-count", "-lec", action="append", metavar="SPEC", help="experts per layer")
    for flag, value, what in ("--", True, "keep the routed output's size"), ("--no-", False, "run plain top-k"):
        add(f"{flag}expert-rescale", action="append_const", dest="expert_rescale", const=value, help=what)

    add = parser.add_argument
    add("-f", "--file", metavar="FILE", help="the prompt of the replies, in place of the two built in; - is stdin")
    add("-md", "--model-draft", dest="draft_model", metavar="MODEL", help="a draft head's own file, or a small model")
    add("-r", "--repetitions", type=int, default=3, metavar="N", help="in each round (default: 3)")
    add("--peer", action="append", default=[], metavar='"PATH FLAGS"', help="a llama-bench to alternate with")
    add("--rounds", type=int, metavar="N", help=f"turns for each engine (default: {PEER_ROUNDS} or 1)")
    add("--profile", action="store_true", help="also show the time of each operation")
    add("-o", "--output", choices=("md", "json", "jsonl", "csv"), default="md", help="(default: md)")
    add("--json", action="store_const", dest="output", const="json", help="the same as -o json")
    own = "-t -ctk -ctv --expert-layers --expert-floor --memory-budget --prefer-resident --repack --no-repack"
    add_running_arguments(parser, skip=tuple(own.split()))


def run(args: argparse.Namespace) -> None:
    """A setting that fails does not stop the others. Whatever ends the run, the rows that were timed are printed."""
    plan, peers = _plan(args), [Peer(command) for command in dict.fromkeys(args.peer)]
    rounds = (PEER_ROUNDS if peers else 1) if args.rounds is None else args.rounds
    for name, count in ("repetitions", plan.repetitions), ("rounds", rounds):
        if count < 1:
            raise InputError(f"the number of {name} is {count}; expected at least 1")
    for peer in peers:
        peer.check(plan)
    if peers and not all(case.is_plain for case in plan):
        note("note: llama-bench has no batches and no drafts, so those tests have no peers")
    rows: list[Row] = []
    failures: dict[str, None] = {}

    def keep(row: Row) -> None:
        rows.append(row)
        if args.output == "jsonl":
            print_json(row)
            print(end="", flush=True)

    try:
        for setting in _settings(args, plan):
            try:
                _measure(setting, replace(plan, threads=setting.threads), peers, rounds, keep)
            except PymoeError as error:
                failures[str(error)] = None
    finally:
        if rows and args.output != "jsonl":
            _print(rows, args.output)
    if failures:
        raise PymoeError("; and ".join(failures))


def _plan(args: argparse.Namespace) -> Plan:
    drafts = args.draft or ["off", "auto"] * bool(args.file or args.draft_model)
    lists = args.n_prompt or [512], args.n_gen or [128], args.n_depth or [0], args.parallel or [1], drafts
    prompts, gens, depths, batches, modes = (tuple(dict.fromkeys(values)) for values in lists)
    if not any(prompts + gens):
        raise InputError("-p and -n are both 0, so there is nothing to time")
    if (args.parallel or modes) and not any(gens):
        raise InputError("-n is 0, but batches and drafts are tests of decode")
    if modes and 1 in gens:
        raise InputError("-n is 1, but a reply's first token comes of its prefill; drafts need at least 2")
    tasks = TASKS if args.file is None else {"reply": text_argument(args)}
    return Plan(prompts, gens, depths, default_threads(), args.repetitions, batches, modes, tasks)


def _settings(args: argparse.Namespace, plan: Plan) -> Iterator[argparse.Namespace]:
    """The arguments as another command would have them, for each model and combination."""
    add_running_arguments(elsewhere := argparse.ArgumentParser())
    usual = vars(elsewhere.parse_args([])) | {"threads": plan.threads}
    swept = {"model": args.models} | {name: dict.fromkeys(getattr(args, name) or [usual[name]]) for name in _SWEPT}
    fixed = vars(args) | {"draft": "auto" if plan.drafts else "off"}
    for values in product(*swept.values()):
        yield argparse.Namespace(**fixed | dict(zip(swept, values, strict=True)))


def _measure(args: argparse.Namespace, plan: Plan, peers: list[Peer], rounds: int, keep: Callable[[Row], None]) -> None:
    with open_model(args, parallel=max(plan.batches), cache_ram=0) as model:
        if args.ctx_size:  # as in llama-bench, the model's own length is no limit
            check_fit(max(case.positions.stop for case in plan), model.ctx_size)
        if peers and model.schedule != model.file_schedule:
            note("note: the peers run the file's own routing, not this schedule")
        comparison, profiles = Comparison(model, peers, plan), {}
        try:
            with progress_bar("bench", rounds * len(list(plan)) * (1 + len(peers)), "test") as advance:
                for _ in range(rounds):
                    comparison.run_round(advance)
            for case in (case for case in plan if args.profile and not case.task):
                profiles[case] = {"profile": profile(comparison.watch, case, plan.repetitions)}
        finally:
            settings = _described(args, model)
            for row in comparison.rows():
                if row["engine"] == OURS:
                    keep(row | settings | profiles.get(Case(*(row[name] for name in Case._fields)), {}))
                else:
                    keep(dict.fromkeys(settings) | row)


def _described(args: argparse.Namespace, model: Model) -> Row:
    """The settings that really ran."""
    schedule, mixtures, reads = model.schedule, model.engine.graph.mixtures, model.expert_reads
    return {
        "type_k": args.cache_type_k,
        "type_v": args.cache_type_v,
        "expert_layers": format_counts(schedule, mixtures),
        "expert_floor": max(schedule.floors.values(), default=0),
        "expert_rescale": schedule.rescale,
        "routing": routing_of(model),
        "memory_budget": reads.budget if reads else None,
        "prefer_resident": args.prefer_resident,
        "repack": model.engine.store.is_packed,
        "override_kv": " ".join(args.override_kv or ()),
    }


def _print(rows: list[Row], form: str) -> None:
    if form == "json":
        print_json(rows)
        return
    print(speed_table(rows) if form == "md" else csv_table(rows))
    show: Callable[[str], None] = print if form == "md" else note
    for row in rows:
        if "profile" in row:
            show(f"\n{profile_table(row)}")
    names = ", ".join(dict.fromkeys(row["model_filename"] for row in rows))
    builds = ", ".join(dict.fromkeys(f"{row['engine']} {row['version']}" for row in rows if row["version"]))
    first = rows[0]
    note(printable(f"{names} on {first['cpu_info']}, with {first['isa']} kernels; {builds}; {first['test_time']}"))


def _listed(parse: Callable[[str], Any], expected: str) -> Callable[[str], list[Any]]:
    """An argparse type for values with commas between. `parse` raises ValueError for a bad one."""

    def parse_list(text: str) -> list[Any]:
        try:
            return [parse(item.strip()) for item in text.strip().removesuffix(",").split(",")]
        except ValueError:
            raise argparse.ArgumentTypeError(f"found {text!r:.40}; expected {expected}, with commas between") from None

    return parse_list


def _among(choices: Sequence[str]) -> Callable[[str], list[str]]:
    return _listed(lambda item: choices[choices.index(item)], f"some of {' '.join(choices)}")


def _counts(least: int) -> Callable[[str], list[int]]:
    def parse(item: str) -> int:
        if not re.fullmatch("[0-9]{1,7}", item) or int(item) < least:
            raise ValueError(item)
        return int(item)

    return _listed(parse, f"counts from {least} up")


class _Repacks(argparse.Action):
    """llama-bench gives the flag a list, and other programs give it nothing. So the next word may be a model."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, text: Any, flag: str | None = None) -> None:
        words = [word.strip() for word in (text or "1").strip().removesuffix(",").split(",")]
        if words[0] not in _REPACK and not words[0].isdigit():
            namespace.named_models, words = [*namespace.named_models, text], ["1"]
        if not set(words) <= set(_REPACK):
            parser.error(f"{flag} is followed by {text!r:.40}; expected 0, 1, auto, a list of those, or nothing")
        namespace.repack = [*(namespace.repack or ()), *(_REPACK[word] for word in words)]
