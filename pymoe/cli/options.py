"""The flags of every command that runs a model, and opening the model that they describe."""

import argparse
import os
import re
from functools import partial
from typing import Any

from pymoe.cli.companions import adapters
from pymoe.cli.console import note
from pymoe.cli.rope import add_rope_arguments
from pymoe.engine.engine import Engine
from pymoe.engine.layout import CACHE_TYPES
from pymoe.engine.store import ExpertReads
from pymoe.files.atomic import refuse_replacing
from pymoe.files.overrides import parse_overrides
from pymoe.files.sizes import format_size
from pymoe.loading import load
from pymoe.model import Model
from pymoe.schedules.schedule import Schedule
from pymoe.schedules.syntax import describe_schedule
from pymoe.sources.paths import DEFAULT_MODEL, resolve

#: The flags that are keywords of `load` under the same name, for the commands that have them.
_LOAD_SETTINGS = (
    *("threads", "ctx_size", "cache_type_k", "cache_type_v", "memory_budget", "prefer_resident", "repack"),
    *("distributed", "draft", "draft_model", "exact_head", "parallel", "cache_dir", "cache_dir_size"),
    *("mmproj", "image_max_tokens"),
)


def add_model_argument(
    parser: argparse.ArgumentParser, optional: bool = False, flags: bool = False, several: bool = False
) -> None:
    """With `flags`, llama.cpp's may name the model instead, and `settle_model` is to be called after parsing."""
    what = "a GGUF file, a checkpoint folder, or a Hub id owner/repo[:TYPE]"
    what += f" (default: {DEFAULT_MODEL})" if optional else "; any number" * several
    if not flags:
        parser.add_argument("model", nargs="?" if optional else None, default=DEFAULT_MODEL, help=what)
        return
    parser.add_argument("model", nargs="*" if several else "?", default=DEFAULT_MODEL if optional else None, help=what)
    names = "-m", "--model", "-hf", "-hfr", "--hf-repo"
    parser.add_argument(*names, dest="named_models", action="append", default=[], metavar="MODEL", help="the same")


def settle_model(args: argparse.Namespace) -> str | None:
    """Sets `args.model`, and `args.models` for commands that take several. Returns what is wrong, if anything."""
    several = isinstance(args.model, list)
    given = (args.model if several else [args.model]) + args.named_models
    args.models = [model for model in given if model is not None and model is not DEFAULT_MODEL] or given[:1] or [None]
    args.model = args.models[0]
    if args.model is None:
        return "the following arguments are required: model"
    return None if several or len(args.models) == 1 else f"found the models {', '.join(args.models)}; expected one"


def integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"invalid int value: {text!r:.40}") from None


class _Repack(argparse.Action):
    """llama-bench gives it a value, and other programs do not. So the word after it may be the model."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        namespace.repack = "auto" if value == "auto" else value not in ("0", "off")
        if value not in (None, "0", "1", "off", "on", "auto"):
            if not hasattr(namespace, "named_models") or re.fullmatch("[01,]+", value):
                parser.error(f"{flag} is followed by {value!r:.40}; expected 0, 1, auto or nothing")
            namespace.named_models = [*namespace.named_models, value]


def add_rule_arguments(group: argparse._ActionsContainer) -> None:
    """The flags that are laid over a schedule's counts."""
    group.add_argument("--expert-floor", type=float, metavar="W", help="drop a token's picks whose weight is below W")
    group.add_argument(
        "--expert-rescale",
        action=argparse.BooleanOptionalAction,
        help="keep the routed output at its trained size, or run plain top-k (default: rescale, unless a schedule "
        "file says otherwise)",
    )


def add_prompt_schedule_argument(group: argparse._ActionsContainer) -> None:
    what = "another schedule for the prompt, such as the trained count; --expert-layers is then the reply's"
    group.add_argument("--prompt-expert-layers", metavar="SPEC", help=what)


def add_running_arguments(parser: argparse.ArgumentParser, skip: tuple[str, ...] = ()) -> None:
    """`skip` names, by their first spelling, the flags that the command defines in its own way."""
    group = parser.add_argument_group("running the model")

    def add(*flags: str, **options: object) -> None:
        if flags[0] not in skip:
            group.add_argument(*flags, **options)  # type: ignore[arg-type]

    add(
        "-t",
        "--threads",
        type=lambda text: None if text == "-1" else integer(text),
        metavar="N",
        help="threads (default: one for each usable core)",
    )
    add("-c", "--ctx-size", type=int, metavar="N", help="the most tokens in a context (default: the model's)")
    add(
        "--expert-layers",
        "--layer-expert-count",
        "-lec",
        metavar="SPEC",
        help="experts per layer: 4, or 8,8,4,... or 0-7:8,9-20:4, or a file from `pymoe tune`",
    )
    if "--expert-floor" not in skip:
        add_rule_arguments(group)
    add("--override-kv", action="append", metavar="KEY=TYPE:VALUE", help="replace a key of the file's metadata")
    add("--memory-budget", metavar="SIZE", help="read experts from the disk, to stay within 4G, say; or off")
    add(
        "--prefer-resident",
        type=float,
        default=0,
        metavar="LEAD",
        help="under a budget, add this to the router's logit of each expert in memory; changes results",
    )
    add(
        "--repack",
        "-rtr",
        "--run-time-repack",
        action=_Repack,
        nargs="?",
        default="auto",
        metavar="0|1|auto",
        help="copy the weights into this CPU's fastest layout (default: auto, in the background if they fit)",
    )
    add("--no-repack", "-nr", dest="repack", action="store_false", help="the same as --repack 0")
    add("-ctk", "--cache-type-k", choices=CACHE_TYPES, default="i16", help="how keys are cached (default: i16)")
    add("-ctv", "--cache-type-v", choices=CACHE_TYPES, default="i16", help="how values are cached (default: i16)")
    add_rope_arguments(parser)


def open_model(args: argparse.Namespace, **options: Any) -> Model:
    """Load the model that the flags describe. `options` are keywords of `load`, and beat the flags."""
    settings = {name: getattr(args, name) for name in _LOAD_SETTINGS if hasattr(args, name)}
    settings = (
        {"draft": "off", "override_kv": parse_overrides(args.override_kv), "lora": adapters(args)} | settings | options
    )
    model = load(args.model, progress=True, **settings)
    engine, reads = model.engine, model.engine.store.reads
    model.schedule = chosen_schedule(args, engine)
    _protect_files(args, engine)
    if reads:
        if args.memory_budget is None:
            size = format_size(reads.budget)
            note(f"note: the model does not fit in memory, so it runs under --memory-budget {size}")
        args.afterwards.append(partial(_report_reads, reads))
    if engine.runner.kernels.name == "scalar" and "PYMOE_ISA" not in os.environ:
        note("warning: this build has no vector kernels for this processor, and is about four times slower for it")
    return model


def open_engine(args: argparse.Namespace) -> Engine:
    """For commands that describe a model without running it. No weights are read."""
    overrides, cache_types = parse_overrides(args.override_kv), (args.cache_type_k, args.cache_type_v)
    _protect_files(args, engine := Engine(resolve(args.model, progress=True), 1, overrides, cache_types))
    return engine


def chosen_schedule(args: argparse.Namespace, engine: Engine, spec: str | None = None) -> Schedule:
    """The schedule that the flags describe. `spec` stands in for `--expert-layers`."""
    counts = next(each for each in (spec, args.expert_layers, engine.default_schedule) if each is not None)
    prompt = getattr(args, "prompt_expert_layers", None)
    return engine.rules.make(counts, args.expert_rescale, args.expert_floor, prompt_schedule=prompt)


def routing_of(model: Model) -> str:
    """The model's schedule in words, for reports."""
    return describe_schedule(model.schedule, model.engine.graph.mixtures)


def _report_reads(reads: ExpertReads) -> None:
    if reads.misses:
        note(f"experts: {reads.hit_rate:.1%} were in memory; {reads.bytes_read / 1e6:,.1f} MB were read from the disk")


def _protect_files(args: argparse.Namespace, engine: Engine) -> None:
    """Refuse an output that is one of the model's files, which are known only now."""
    if isinstance(output := getattr(args, "output", None), str) and args.command != "bench":
        refuse_replacing(output, *engine.file.paths)
