"""Quality and speed against cost, on unseen prose and code: the table and the chart of docs/schedules.md.

    python -m bench.quality_curve granite.gguf --prose wiki.test.raw --chart docs/quality-curve.svg

Prose is the second half of the given text, and code is from Python's standard library. Both are scored as
`pymoe perplexity` scores them. The speeds want an idle machine.
"""

import argparse
import sysconfig
from pathlib import Path

import pymoe
from pymoe.files.text import read_text
from pymoe.quality.calibration import built_in_text, split_text, spread
from pymoe.quality.chart import write_chart
from pymoe.quality.perplexity import Quality, measure, text_chunks
from pymoe.quality.speed import measure_speeds
from pymoe.quality.tuning import Tuner
from pymoe.schedules.schedule import Schedule

KINDS = ("uniform", "static", "tuned")
MODULES = ("argparse", "calendar", "difflib", "ftplib", "inspect", "pdb", "tarfile")
HEAD = (
    "Budget|KL, uniform|KL, `--static`|KL, tuned|Tuned: bytes %|Top-1 %|Perplexity|Prefill, tokens/s|Decode, tokens/s"
)


def schedules_for(tuner: Tuner, budgets: list[float]) -> dict[tuple[float, str], Schedule]:
    """By budget and kind. The trained routing comes first, since `measure` compares with the first."""
    schedules = {(1.0, "tuned"): tuner.trained}
    for budget in budgets:
        found = tuner.uniform(budget), tuner.for_budget(budget, static=True), tuner.for_budget(budget)
        schedules |= {(budget, kind): schedule for kind, schedule in zip(KINDS, found, strict=True)}
    # The least change that there can be. Activations then round another way, and that alone is a divergence.
    first = min(tuner.engine.graph.mixtures)
    return schedules | {(1.0, "noise"): tuner.engine.rules.make(tuner.trained, expert_gain={first: 1.0001})}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prose", required=True, help="a long text, such as WikiText-2's test set")
    parser.add_argument("--budgets", type=float, nargs="+", default=[0.25, 0.375, 0.5, 0.625, 0.75], help="below 1")
    parser.add_argument("--chunks", type=int, default=5, help="from each text")
    parser.add_argument("-c", "--ctx-size", type=int, default=512, help="tokens in a chunk; tuning takes half")
    parser.add_argument("--chart", metavar="OUT.svg")
    parser.add_argument("-t", "--threads", type=int)
    args = parser.parse_args()

    engine = pymoe.load(args.model, threads=args.threads).engine
    prose, library = read_text(args.prose), Path(sysconfig.get_path("stdlib"))
    texts = {"Prose": prose[len(prose) // 2 :], "Code": "".join(read_text(library / f"{m}.py") for m in MODULES)}
    search = split_text(engine.tokenizer, built_in_text(), args.ctx_size // 2).search
    tuner = Tuner(engine, search, progress=True)
    schedules = schedules_for(tuner, args.budgets)

    def chunks_of(text: str, most: int) -> list[list[int]]:
        return spread(text_chunks(engine.tokenizer, text, args.ctx_size), most)

    scores: dict[str, dict[tuple[float, str], Quality]] = {}
    for title, text in texts.items():
        qualities = measure(engine.runner, chunks_of(text, args.chunks), list(schedules.values()))
        scores[title] = dict(zip(schedules, qualities, strict=True))
    budgets = [*args.budgets, 1.0]
    speeds = measure_speeds(engine.runner, chunks_of(built_in_text(), 3), [schedules[b, "tuned"] for b in budgets])

    print(f"| {HEAD.replace('|', ' | ')} |\n{'| --- ' * 9}|")
    for budget, speed in zip(budgets, speeds, strict=True):
        by_text = []
        for rows in scores.values():
            tuned = rows[budget, "tuned"]
            divergences = [f"{rows.get((budget, kind), tuned).kl_divergence.value:.3g}" for kind in KINDS]
            shares = f"{100 * tuner.cost(tuned):.1f}", f"{100 * tuned.top1_agreement.value:.0f}"
            by_text.append([*divergences, *shares, f"{tuned.perplexity.value:.1f}"])
        rates = (f"{ours:,.0f} ({ours / trained:.2f}x)" for ours, trained in zip(speed, speeds[-1], strict=True))
        print("|", " | ".join([f"{budget:g}", *map(" / ".join, zip(*by_text, strict=True)), *rates]), "|")
    noise = " / ".join(f"{rows[1.0, 'noise'].kl_divergence.value:.4f}" for rows in scores.values())
    print(f"\nRounding alone, with one layer's routing weights changed by 0.01%, gives a KL of {noise}.")
    if args.chart:
        panels = {
            title: {
                kind: [(tuner.cost(rows[b, kind]), rows[b, kind].kl_divergence.value) for b in args.budgets]
                for kind in reversed(KINDS)
            }
            for title, rows in scores.items()
        }
        write_chart(args.chart, panels)


if __name__ == "__main__":
    main()
