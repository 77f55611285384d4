"""`pymoe perplexity`: how well a model predicts a text, and what other routings save and lose."""

import argparse
from typing import Any

from pymoe.cli.charts import add_chart_argument, check_chart
from pymoe.cli.companions import add_companion_arguments
from pymoe.cli.console import add_text_arguments, print_json, printable, text_argument
from pymoe.cli.options import (
    add_model_argument,
    add_prompt_schedule_argument,
    add_running_arguments,
    chosen_schedule,
    open_model,
)
from pymoe.engine.costs import weight_bytes
from pymoe.engine.engine import Engine
from pymoe.errors import InputError
from pymoe.loading import load
from pymoe.quality.chart import write_chart
from pymoe.quality.perplexity import Quality, compare, text_chunks
from pymoe.quality.speed import TIMED_CHUNKS, measure_speeds
from pymoe.schedules.schedule import Schedule
from pymoe.schedules.syntax import describe_schedule

Row = dict[str, Any]
#: By heading: a row's field, what it is multiplied by, and its format.
_COLUMNS = {
    "experts": ("mean_experts", 1, ".2f"),
    "MB/token": ("bytes_per_token", 1e-6, ",.1f"),
    "prefill/s": ("prefill_per_second", 1, ",.0f"),
    "decode/s": ("decode_per_second", 1, ",.1f"),
    "perplexity": ("perplexity", 1, ",.3f"),
    "KL": ("kl_divergence", 1, ".4f"),
    "+/-": ("kl_divergence_stderr", 1, ".4f"),
    "top-1": ("top1_agreement", 1, ".1%"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, flags=True)
    add_text_arguments(parser, "the text")
    add = parser.add_argument
    add("-c", "--ctx-size", type=int, default=512, metavar="N", help="tokens in a chunk (default: 512)")
    add("--chunks", type=int, default=-1, metavar="N", help="the most chunks to use (default: all)")
    add("--against", metavar="MODEL", help="measure KL divergence and top-1 agreement from this model")
    add(
        "--expert-layers",
        "--layer-expert-count",
        "-lec",
        dest="schedules",
        action="append",
        metavar="SPEC",
        help="experts per layer; repeat it for a table of each schedule's bytes, speed and KL divergence",
    )
    add_prompt_schedule_argument(parser)
    add_chart_argument(parser)
    add("--json", action="store_true", help="print the figures as JSON")
    add_companion_arguments(parser, sees=False)
    add_running_arguments(parser, skip=("-c", "--expert-layers"))
    parser.set_defaults(expert_layers=None)


def run(args: argparse.Namespace) -> None:
    text, most = text_argument(args), None if args.chunks == -1 else args.chunks
    check_chart(args)
    specs = args.schedules or [None]
    with open_model(args, ctx_size=None) as model:
        engine, theirs = model.engine, (model.engine, model.file_schedule)
        schedules = [chosen_schedule(args, engine, spec) for spec in specs]
        if args.against is not None:
            other = load(args.against, threads=args.threads, draft="off", progress=True)
            theirs = other.engine, other.schedule
        elif args.chart and set(schedules) == {model.file_schedule}:
            raise InputError("--chart draws divergences from the file's routing; give another with --expert-layers")
        qualities = compare(engine, schedules, theirs, text, args.ctx_size, most, progress=True)
        is_table = len(specs) > 1
        rows = [
            _row(engine, schedule, quality, is_table) | {"expert_layers": spec, "ctx_size": args.ctx_size}
            for spec, schedule, quality in zip(specs, schedules, qualities, strict=True)
        ]
        if is_table or args.chart:
            chunks = text_chunks(engine.tokenizer, text, args.ctx_size, min(TIMED_CHUNKS, most or TIMED_CHUNKS))
            for row, speed in zip(rows, measure_speeds(engine.runner, chunks, schedules), strict=True):
                row |= {"prefill_per_second": speed.prefill, "decode_per_second": speed.decode}
    reference = "file's routing" if args.against is None else "other model"
    if args.json:
        print_json(rows if is_table else rows[0])
    else:
        print(_table(rows, reference) if is_table else _lines(rows[0], qualities[0], reference))
    if args.chart:
        _draw(args.chart, rows, reference)


def _row(engine: Engine, schedule: Schedule, ours: Quality, is_table: bool) -> Row:
    """A lone run of the reference itself has nothing to be compared with."""
    row: Row = {"perplexity": ours.perplexity.value, "stderr": ours.perplexity.stderr, "scored_tokens": ours.tokens}
    if ours.reference or is_table:
        row |= {
            "base_perplexity": (ours.reference or ours).perplexity.value,
            "kl_divergence": ours.kl_divergence.value,
            "kl_divergence_stderr": ours.kl_divergence.stderr,
            "top1_agreement": ours.top1_agreement.value,
            "top1_agreement_stderr": ours.top1_agreement.stderr,
            "mean_experts": ours.mean_experts,
        }
    return row | {
        "bytes_per_token": round(weight_bytes(engine.runner.logits, [0] * len(schedule)) + ours.expert_bytes),
        "expert_bytes_per_token": round(ours.expert_bytes),
        "chunks": ours.chunks,
        "schedule": schedule,
        "prompt_schedule": schedule.prompt,
        "expert_rescale": schedule.rescale,
        "routing": describe_schedule(schedule, engine.graph.mixtures),
    }


def _lines(row: Row, ours: Quality, reference: str) -> str:
    lines = [f"perplexity       {ours.perplexity.value:.4f} +/- {ours.perplexity.stderr:.4f}"]
    if base := ours.reference:
        lines += [
            f"  {reference:15}{base.perplexity.value:.4f} +/- {base.perplexity.stderr:.4f}",
            f"KL divergence    {ours.kl_divergence.value:.4f} +/- {ours.kl_divergence.stderr:.4f}",
            f"top-1 agreement  {ours.top1_agreement.value:.2%} +/- {ours.top1_agreement.stderr:.2%}",
            f"mean experts     {ours.mean_experts:.2f}, against {base.mean_experts:.2f}",
            f"read per token   {row['bytes_per_token'] / 1e6:,.1f} MB",
            f"schedule         {row['routing']}",
        ]
    return "\n".join([*lines, f"scored           {_scored(row)}"])


def _table(rows: list[Row], reference: str) -> str:
    cells = [[*_COLUMNS, "schedule"]]
    cells += [[*(format(row[name] * by, form) for name, by, form in _COLUMNS.values()), _label(row)] for row in rows]
    widths = [max(len(line[column]) for line in cells) for column in range(len(_COLUMNS))]
    lines = ["  ".join([*map(str.rjust, line, widths), line[-1]]) for line in cells]
    summary = (
        f"Scored {_scored(rows[0])}, against the {reference}, whose perplexity is {rows[0]['base_perplexity']:,.3f}."
    )
    return "\n".join([*lines, summary])


def _scored(row: Row) -> str:
    return f"{row['scored_tokens']:,} tokens in {row['chunks']} chunk{'s' * (row['chunks'] > 1)}"


def _label(row: Row) -> str:
    """A file's name says more than its counts, which may differ in every layer."""
    spec = row["expert_layers"] or ""
    return printable(f"{spec}: {row['routing']}") if spec.strip("0123456789,:- ") else str(row["routing"])


def _draw(path: str, rows: list[Row], reference: str) -> None:
    costs = {"Bytes": ("bytes_per_token", 1e-6), "Speed": ("decode_per_second", 1)}
    panels: dict[str, dict[str, list[tuple[float, float]]]] = {title: {} for title in costs}
    for title, (name, by) in costs.items():
        for row in (row for row in rows if row["kl_divergence"] > 0):
            panels[title].setdefault(f"{_label(row):.40}", []).append((row[name] * by, row["kl_divergence"]))
    axes = {"Bytes": "MB read for a token", "Speed": "decoded tokens a second"}
    write_chart(path, panels, cost=axes, base=f"the {reference}")
