"""`pymoe tune`: find a schedule for a budget or a quality limit, check it on other text, and write it."""

import argparse
from pathlib import Path

from pymoe.cli.charts import add_chart_argument, check_chart
from pymoe.cli.console import add_text_arguments, note, print_json, text_argument
from pymoe.cli.options import add_model_argument, add_running_arguments, open_model
from pymoe.files.atomic import check_writable
from pymoe.quality.calibration import CHUNK_TOKENS, MOST_CHUNKS
from pymoe.quality.chart import write_chart
from pymoe.quality.report import Rows, Tuning

# The search sets the routing itself.
_UNUSED = {"expert_layers": None, "expert_floor": None, "expert_rescale": None, "prefer_resident": 0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--budget", type=float, metavar="SHARE", help="spend this share of the expert bytes, such as 0.5")
    goal.add_argument("--max-kl", type=float, metavar="NATS", help="spend as little as this KL divergence allows")
    parser.add_argument("-o", "--output", metavar="tuned.json", required=True, help="the schedule file to write")
    parser.add_argument("--static", action="store_true", help="give each layer a fixed count, with no floors")
    add_text_arguments(parser, "the calibration text (default: a built-in mixture)", required=False)
    for flags, default, what in [
        (("-c", "--ctx-size"), CHUNK_TOKENS, "tokens in a chunk"),
        (("--chunks",), MOST_CHUNKS, "the most chunks to use"),
    ]:
        parser.add_argument(*flags, type=int, default=default, metavar="N", help=f"{what} (default: {default})")
    parser.add_argument(
        "--prompt-expert-layers", metavar="SPEC", help="tune for replies to prompts that are read under this schedule"
    )
    add_chart_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_running_arguments(parser, skip=("-c", *(f"--{name.replace('_', '-')}" for name in _UNUSED)))
    parser.set_defaults(**_UNUSED)


def run(args: argparse.Namespace) -> None:
    text, output = None if args.file is None and args.prompt is None else text_argument(args), Path(args.output)
    goal = {"max_kl": args.max_kl} if args.budget is None else {"budget": args.budget}
    check_writable(output)
    check_chart(args)
    with open_model(args, ctx_size=None) as model:
        settings = {name: getattr(args, name) for name in ("static", "ctx_size", "chunks", "prompt_expert_layers")}
        tuning = model.tune(text, **goal, **settings, progress=True)
    tuning.schedule.save(output, goal | {"held_out": tuning.held_out})
    if chart := args.chart:
        _draw(chart, tuning)
    rows = {name: row | tuning.speedups[name] for name, row in tuning.held_out.items()}
    if args.json:
        print_json(goal | {"output": output, "chart": chart, "expert_layers": tuning.schedule, "held_out": rows})
    else:
        _print_table(rows)
    _warn(rows)
    note(f"wrote {output}{f' and {chart}' if chart else ''}; use it with --expert-layers {output}")


def _draw(path: str, tuning: Tuning) -> None:
    measured = {_label(name): [(row["cost"], row["kl_divergence"])] for name, row in reversed(tuning.held_out.items())}
    del measured["trained"]
    write_chart(path, {f"{tuning.schedule.model['name']:.50}, held-out text": measured}, tuning.frontier)


def _label(name: str) -> str:
    return name.replace("_", ", ")


def _print_table(rows: Rows) -> None:
    print(f"{'on held-out text':18} experts  bytes  {'KL divergence':17}  top-1  prefill  decode")
    for name, row in rows.items():
        print(
            f"{_label(name):18} {row['mean_experts']:7.2f} {row['cost']:6.1%}  "
            f"{row['kl_divergence']:6.4f} +/- {row['kl_divergence_stderr']:6.4f} {row['top1_agreement']:6.1%} "
            f"{row['prefill_speedup']:7.2f}x {row['decode_speedup']:6.2f}x"
        )


def _warn(rows: Rows) -> None:
    ours = rows["tuned"]
    if min(rows[name]["kl_divergence"] for name in ("uniform", "uniform_rescaled")) < ours["kl_divergence"]:
        note("warning: on held-out text a uniform count did better than the tuned schedule; try more text")
