"""`pymoe inspect`: what a model is made of and what a token costs, without running it."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from pymoe.benchmark.bandwidth import read_bandwidth
from pymoe.benchmark.forecast import Machine, tokens_per_second
from pymoe.benchmark.tables import markdown
from pymoe.cli.console import note, print_json, printable
from pymoe.cli.options import add_model_argument, add_running_arguments, chosen_schedule, open_engine
from pymoe.engine.costs import weight_bytes
from pymoe.engine.engine import Engine
from pymoe.engine.threads import workers
from pymoe.errors import ModelError
from pymoe.placement.choice import budget_for
from pymoe.placement.disk import forecast
from pymoe.placement.disk.division import Footprint
from pymoe.schedules.schedule import Schedule
from pymoe.schedules.syntax import describe_schedule, format_counts
from pymoe.sources.paths import Source, in_cache
from pymoe.system import available_memory

_USUAL_CONTEXT, _USUAL_PROMPT, _WORKING_BYTES = 8192, 512, 500 << 20
_RULES = {
    "floors": "a floor on weights",
    "gains": "gains",
    "banned": "some experts never picked",
    "forced": "some experts always run",
    "biases": "some experts favoured or avoided",
    "expert_gains": "some experts scaled",
    "sizes": "picks ranked by their expected output",
    "spared": "the first tokens routed as trained",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--tensors", action="store_true", help="list every tensor")
    parser.add_argument("--estimate", action="store_true", help="for a local file too, say if it fits and how fast")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")
    add_running_arguments(parser)


def run(args: argparse.Namespace) -> None:
    args.threads = workers(args.threads).count
    if not (facts := _published(args)):
        engine = open_engine(args)
        facts = _facts(engine, chosen_schedule(args, engine), engine.context_size(args.ctx_size))
        facts["budget"] = _budget(engine, facts, args)
        facts["quantizations"] = [_outlook(engine.file.path.stem, engine, args)] if args.estimate else []
    if args.json:
        print_json(facts)
        return
    for label, text in _summary(facts).items():
        print(printable(f"{label:<18}{text}"))
    if facts["quantizations"]:
        print(f"\n{_outlook_table(facts['quantizations'])}")
    if args.tensors:
        width = max(len(tensor["name"]) for tensor in facts["tensors"])
        print()
        for tensor in facts["tensors"]:
            shape = " x ".join(map(str, tensor["shape"]))
            print(printable(f"{tensor['name']:<{width}}  {tensor['type']:<8}{shape:>20}{_size(tensor['bytes']):>12}"))


def _published(args: argparse.Namespace) -> dict[str, Any] | None:
    """For GGUF files on the Hub that are not here yet, from their headers alone."""
    source = Source.parse(args.model)
    if source.is_local or in_cache(source):
        return None
    from pymoe.sources.hub import download_headers

    with tempfile.TemporaryDirectory() as folder:
        facts, outlooks = None, []
        for name, path in download_headers(source, Path(folder)).items():
            try:
                engine = open_engine(argparse.Namespace(**vars(args) | {"model": path}))
            except ModelError as error:
                note(printable(f"{name} cannot run: {error}"))
                continue
            outlooks.append(_outlook(name, engine, args))
            if facts is None:
                facts = _facts(engine, chosen_schedule(args, engine), engine.context_size(args.ctx_size))
                facts |= {"path": f"{source.place}/{name}", "budget": None}
        if facts is None and any(Path(folder).iterdir()):
            raise ModelError(f"none of the files of {source.place} can run")
    return facts and facts | {"quantizations": sorted(outlooks, key=lambda row: row["bytes"])}


def _outlook(name: str, engine: Engine, args: argparse.Namespace) -> dict[str, Any]:
    schedule, size = chosen_schedule(args, engine), sum(tensor.nbytes for tensor in engine.file.tensors.values())
    ctx_size = engine.context_size(args.ctx_size or min(_USUAL_CONTEXT, engine.context_length))
    prompt = min(_USUAL_PROMPT, ctx_size)
    steps = {
        "tokens_per_second": range(1),
        "full_tokens_per_second": range(ctx_size - 1, ctx_size),
        "prefill_tokens_per_second": range(prompt),
        "full_prefill_tokens_per_second": range(ctx_size - prompt, ctx_size),
    }
    machine = Machine(args.threads, packs=bool(args.repack))
    return {
        "name": name,
        "bytes": size,
        "bytes_per_token": weight_bytes(engine.runner.logits, schedule),
        "ctx_size": ctx_size,
        "fits": size + engine.runner.storage.layout.bytes_for(ctx_size) + _WORKING_BYTES <= available_memory(),
        "threads": args.threads,
    } | {field: tokens_per_second(engine.runner, schedule, at, machine) for field, at in steps.items()}


def _outlook_table(rows: list[dict[str, Any]]) -> str:
    speeds = {
        "tokens_per_second": "decode tokens/s, empty",
        "full_tokens_per_second": "decode tokens/s, full",
        "prefill_tokens_per_second": "prefill tokens/s, empty",
        "full_prefill_tokens_per_second": "prefill tokens/s, full",
    }
    header = ["file", "size", "read per token", "fits", *speeds.values()]
    body = [
        [
            printable(row["name"]),
            _size(row["bytes"]),
            _size(row["bytes_per_token"]),
            "yes" if row["fits"] else "no",
            *(f"{row[field]:,.1f}" for field in speeds),
        ]
        for row in rows
    ]
    threads, ctx_size = rows[0]["threads"], rows[0]["ctx_size"]
    caption = f"Estimates for -t {threads}, with the weights in memory and a context of {ctx_size:,} tokens:"
    return f"{caption}\n\n{markdown(header, body)}"


def _facts(engine: Engine, schedule: Schedule, ctx_size: int) -> dict[str, Any]:
    mixtures, tensors = engine.graph.mixtures, engine.file.tensors.values()
    return engine.identity | {
        "path": engine.file.path,
        "context_length": engine.context_length,
        "ctx_size": ctx_size,
        "moe_layers": list(mixtures),
        "schedule": schedule,
        "expert_rescale": schedule.rescale,
        "routing": describe_schedule(schedule, mixtures),
        "trained_schedule": [mixtures[layer].count if layer in mixtures else 0 for layer in range(len(schedule))],
        "tensor_bytes": sum(tensor.nbytes for tensor in tensors),
        "expert_bytes": sum(mixture.experts * mixture.expert_bytes for mixture in mixtures.values()),
        "bytes_per_token": weight_bytes(engine.runner.logits, schedule),
        "expert_bytes_per_token": sum(schedule[layer] * mixture.expert_bytes for layer, mixture in mixtures.items()),
        "cache_bytes": engine.runner.storage.layout.bytes_for(ctx_size),
        "tensors": [
            {"name": tensor.name, "type": tensor.format.name, "shape": tensor.shape, "bytes": tensor.nbytes}
            for tensor in tensors
        ],
    }


def _budget(engine: Engine, facts: dict[str, Any], args: argparse.Namespace) -> dict[str, Any] | None:
    """An estimate for the budget that was given, or for the one that the model would get here."""
    footprint = Footprint(engine.file, engine.graph)
    if (budget := budget_for(footprint, args.memory_budget)) is None:
        return None
    division = footprint.divide(budget)
    read = forecast.disk_bytes(footprint, division, facts["schedule"])
    memory_speed = read_bandwidth(args.threads)
    disk_speed = forecast.disk_speed(footprint) if read else None
    seconds = facts["bytes_per_token"] / memory_speed + (read / disk_speed if disk_speed else 0)
    return {
        "bytes": budget,
        "shared_bytes": footprint.shared_bytes,
        "expert_cache_bytes": division.cache_bytes,
        "working_bytes": division.working_bytes,
        "hit_rate": 1 - read / max(facts["expert_bytes_per_token"], 1),
        "disk_bytes_per_token": round(read),
        "memory_bytes_per_second": memory_speed,
        "disk_bytes_per_second": disk_speed,
        "tokens_per_second": 1 / seconds,
    }


def _summary(facts: dict[str, Any]) -> dict[str, str]:
    types: Counter[str] = Counter()
    for tensor in facts["tensors"]:
        types[tensor["type"]] += tensor["bytes"]
    lines = {
        "name": facts["name"],
        "file": str(facts["path"]),
        "architecture": facts["architecture"],
        "blocks": f"{facts['block_count']}, of width {facts['embedding_length']}",
        "vocabulary": f"{facts['vocab_size']:,} tokens",
        "context": f"{facts['ctx_size']:,} tokens, whose cache takes {_size(facts['cache_bytes'])} when full",
        "weights": f"{_size(facts['tensor_bytes'])} in {len(facts['tensors'])} tensors",
        "formats": ", ".join(f"{name} {size / facts['tensor_bytes']:.1%}" for name, size in types.most_common()),
        "read per token": "at most " * bool(facts["schedule"].floors) + _size(facts["bytes_per_token"]),
    }
    if layers := facts["moe_layers"]:
        lines["read per token"] += f", of which {_size(facts['expert_bytes_per_token'])} are routed experts"
        lines["experts"] = f"{facts['expert_count']} in {len(layers)} layers, {_size(facts['expert_bytes'])} in all"
        rules = ", ".join(_RULES[name] for name in facts["schedule"].options if name in _RULES)
        lines["schedule"] = facts["routing"] + f", with {rules}" * bool(rules)
        lines["trained with"] = format_counts(facts["trained_schedule"], layers)
    if budget := facts["budget"]:
        lines["memory budget"] = (
            f"{_size(budget['bytes'])}: {_size(budget['shared_bytes'])} of shared weights, "
            f"{_size(budget['expert_cache_bytes'])} of experts and {_size(budget['working_bytes'])} to work in"
        )
        lines["estimated reads"] = (
            f"{_size(budget['disk_bytes_per_token'])} a token from the disk, "
            f"with {budget['hit_rate']:.0%} of picks in memory if routers pick evenly"
        )
        speeds = ((name, budget[f"{name}_bytes_per_second"]) for name in ("memory", "disk"))
        measured = " and ".join(f"{name} at {speed / 1e9:.1f} GB/s" for name, speed in speeds if speed)
        lines["estimated decode"] = f"{budget['tokens_per_second']:,.1f} tokens/s, with {measured}"
    return lines


def _size(count: int) -> str:
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if count >= pair[0]), (1e3, "kB"))
    return f"{count / unit:,.1f} {name}"
