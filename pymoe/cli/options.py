"""The flags of every command that runs a model, and opening the model that they describe."""

import argparse
from functools import partial
from typing import Any

from pymoe.budget.division import format_size
from pymoe.cli.console import note
from pymoe.engine.layout import CACHE_TYPES
from pymoe.engine.loaded import Engine
from pymoe.engine.placement import ExpertPlacement, ExpertReads
from pymoe.files.overrides import parse_overrides
from pymoe.model import Model, load
from pymoe.sources import DEFAULT_MODEL, resolve


def add_model_argument(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    what = "a GGUF file, a checkpoint folder, or a Hub id owner/repo[:TYPE]"
    if optional:
        parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help=f"{what} (default: %(default)s)")
    else:
        parser.add_argument("model", help=what)


def add_running_arguments(parser: argparse.ArgumentParser, skip: tuple[str, ...] = ()) -> None:
    """`skip` names, by their first spelling, the flags that the command defines in its own way."""
    group = parser.add_argument_group("running the model")

    def add(*flags: str, **options: object) -> None:
        if flags[0] not in skip:
            group.add_argument(*flags, **options)  # type: ignore[arg-type]

    add("-t", "--threads", type=int, metavar="N", help="threads (default: one for each usable core)")
    add("-c", "--ctx-size", type=int, metavar="N", help="the most tokens in a context (default: the model's)")
    add(
        "--expert-layers",
        "--layer-expert-count",
        "-lec",
        metavar="SPEC",
        help="experts per layer: 4, or 8,8,4,... or 0-7:8,9-20:4, or a file from `pymoe tune`",
    )
    add("--expert-floor", type=float, metavar="W", help="drop a token's picks whose weight is below W")
    add("--expert-rescale", action="store_true", default=None, help="keep the routed output at its trained size")
    add("--override-kv", action="append", metavar="KEY=TYPE:VALUE", help="replace a key of the file's metadata")
    add("--memory-budget", metavar="SIZE", help="read experts from the disk, to stay within 4G, say; or off")
    add(
        "--prefer-resident",
        type=float,
        default=0,
        metavar="LEAD",
        help="under a budget, add this to the router's logit of each expert in memory; changes results",
    )
    add("-ctk", "--cache-type-k", choices=CACHE_TYPES, default="i16", help="how keys are cached (default: i16)")
    add("-ctv", "--cache-type-v", choices=CACHE_TYPES, default="i16", help="how values are cached (default: i16)")


def open_model(args: argparse.Namespace, hint: bool = True, **instead: Any) -> Model:
    """`instead` replaces arguments of `load`, for commands whose flags hold lists or mean something else.

    A command that may yet refuse its input leaves `hint` off and gives it later, so that an error stands alone.
    """
    arguments: dict[str, Any] = {
        "expert_layers": args.expert_layers,
        "threads": args.threads,
        "override_kv": parse_overrides(args.override_kv),
        "memory_budget": args.memory_budget,
        "prefer_resident": args.prefer_resident,
        "ctx_size": args.ctx_size,
        "cache_type_k": args.cache_type_k,
        "cache_type_v": args.cache_type_v,
    }
    model: Model = getattr(args, "load", load)(args.model, progress=True, **arguments | instead)
    if reads := model._engine().placement.reads:
        if args.memory_budget is None:
            note(
                f"note: the model does not fit in memory, so it runs under --memory-budget {format_size(reads.budget)}"
            )
        getattr(args, "afterwards", []).append(partial(_report_reads, reads))
    model.schedule = model.make_schedule(rescale=args.expert_rescale, floor=args.expert_floor)
    if hint:
        hint_at_rescaling(model)
    return model


def hint_at_rescaling(model: Model) -> None:
    trained = model._engine().file_schedule
    if not model.schedule.rescale and any(0 < ours < its for ours, its in zip(model.schedule, trained, strict=True)):
        note("hint: with fewer experts, --expert-rescale usually keeps more quality, and `pymoe tune` more still")


def _report_reads(reads: ExpertReads) -> None:
    if reads.misses:
        note(f"experts: {reads.hit_rate:.1%} were in memory; {reads.bytes_read / 1e6:,.1f} MB were read from the disk")


def open_unloaded(args: argparse.Namespace) -> Model:
    """The model that the flags describe, for looking at: nothing reads its weights in."""
    overrides, cache_types = parse_overrides(args.override_kv), (args.cache_type_k, args.cache_type_v)
    engine = Engine(resolve(args.model, progress=True), 1, overrides, cache_types, ExpertPlacement())
    model = Model(engine, args.expert_layers, args.ctx_size)
    model.schedule = model.make_schedule(rescale=args.expert_rescale, floor=args.expert_floor)
    return model
