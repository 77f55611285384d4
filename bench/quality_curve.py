"""Quality against cost on unseen prose and code: the table and the chart of docs/schedules.md.

    python bench/quality_curve.py granite.gguf --prose wiki.test.raw    # tunes once, then scores every budget
    python bench/quality_curve.py granite.gguf --speeds                 # times those schedules; wants an idle machine

Prose is the second half of the given text, and code is from Python's standard library. Both are scored as
`pymoe perplexity` scores them. The schedules stay in a folder between the two steps.
"""

import argparse
import json
import re
import sysconfig
from pathlib import Path
from typing import Any

import pymoe
from pymoe.engine.engine import Engine
from pymoe.files.atomic import write_whole
from pymoe.files.text import read_text
from pymoe.quality.calibration import built_in_text, split_text, spread
from pymoe.quality.chart import write_chart
from pymoe.quality.perplexity import measure, text_chunks
from pymoe.quality.speed import measure_speeds
from pymoe.quality.tuning import Tuner
from pymoe.schedules.schedule import Schedule

ROOT = Path(__file__).resolve().parent.parent
RESULTS, PAGE, CHART = ROOT / "bench/quality_curve.json", ROOT / "docs/schedules.md", ROOT / "docs/quality-curve.svg"
VERSION = 1
BUDGETS = (0.25, 0.375, 0.5, 0.625, 0.75)
KINDS = ("tuned", "uniform", "static")
MODULES = ("argparse", "calendar", "difflib", "ftplib", "inspect", "pdb", "tarfile")
START, END = "<!-- curve: start -->", "<!-- curve: end -->"
Results = dict[str, Any]


def tuned_schedules(engine: Engine, folder: Path) -> dict[str, Schedule]:
    tuner = Tuner(engine, split_text(engine.tokenizer, built_in_text()).search, progress=True)
    schedules = {"trained": tuner.trained}
    for budget in BUDGETS:
        found = tuner.for_budget(budget), tuner.uniform(budget), tuner.for_budget(budget, static=True)
        schedules |= {f"{budget} {kind}": schedule for kind, schedule in zip(KINDS, found, strict=True)}
        found[0].save(folder / f"{budget}.json")
    # The least change that there can be. Activations then round another way, and that alone is a divergence.
    schedules["noise"] = engine.rules.make(tuner.trained, expert_gain={min(engine.graph.mixtures): 1.0001})
    return schedules


def score(engine: Engine, schedules: dict[str, Schedule], text: str, chunks: int) -> Results:
    qualities = measure(engine.runner, spread(text_chunks(engine.tokenizer, text), chunks), list(schedules.values()))
    return {
        name: {
            "cost": round(quality.expert_bytes / qualities[0].expert_bytes, 4),
            "kl": round(quality.kl_divergence.value, 4),
            "kl_stderr": round(quality.kl_divergence.stderr, 4),
            "top1": round(quality.top1_agreement.value, 4),
            "perplexity": round(quality.perplexity.value, 3),
        }
        for name, quality in zip(schedules, qualities, strict=True)
    }


def time_schedules(engine: Engine, folder: Path) -> Results:
    schedules = {"trained": engine.file_schedule}
    schedules |= {f"{budget} tuned": engine.rules.make(folder / f"{budget}.json") for budget in BUDGETS}
    chunks = spread(text_chunks(engine.tokenizer, built_in_text()), 3)
    engine.placement.wait_until_loaded()
    speeds = measure_speeds(engine.runner, chunks, list(schedules.values()))
    return {name: [round(rate, 1) for rate in speed] for name, speed in zip(schedules, speeds, strict=True)}


def table(results: Results) -> str:
    def pair(name: str, figure: str, form: str) -> str:
        return " / ".join(format(rows[name][figure], form) for rows in results["quality"].values())

    def speeds(name: str) -> list[str]:
        if "speeds" not in results:
            return ["", ""]
        rates = zip(results["speeds"][name], results["speeds"]["trained"], strict=True)
        return [f"{ours:,.0f} ({ours / trained:.2f}x)" for ours, trained in rates]

    head = ["Budget", "KL, uniform", "KL, `--static`", "KL, tuned"]
    rows = [[*head, "Tuned: bytes %", "Top-1 %", "Perplexity", "Prefill, tokens/s", "Decode, tokens/s"], ["---"] * 9]
    for budget in (*BUDGETS, 1):
        names = [f"{budget} {kind}" if budget < 1 else "trained" for kind in (*KINDS[1:], KINDS[0])]
        tuned = [pair(names[-1], *column) for column in (("cost", ".1%"), ("top1", ".0%"), ("perplexity", ".1f"))]
        divergences = [pair(name, "kl", "#.3g" if budget < 1 else "g") for name in names]
        rows.append([f"{budget:g}", *divergences, *(cell.replace("%", "") for cell in tuned), *speeds(names[-1])])
    lines = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    noise = pair("noise", "kl", ".4f")
    return f"{lines}\nRounding alone, with one layer's routing weights changed by 0.01%, gives a KL of {noise}.\n"


def publish(results: Results) -> None:
    page = re.sub(f"{START}.*{END}", lambda _: f"{START}\n{table(results)}{END}", PAGE.read_text("utf-8"), flags=re.S)
    for path, text in ((RESULTS, json.dumps(results, indent=1) + "\n"), (PAGE, page)):
        with write_whole(path) as file:
            file.write(text.encode())
    panels = {
        title: {kind: [(rows[f"{b} {kind}"]["cost"], rows[f"{b} {kind}"]["kl"]) for b in BUDGETS] for kind in KINDS}
        for title, rows in results["quality"].items()
    }
    write_chart(CHART, panels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    step = parser.add_mutually_exclusive_group(required=True)
    step.add_argument("--prose", type=Path, help="a long text, such as WikiText-2's test set")
    step.add_argument("--speeds", action="store_true", help="time the schedules that the first step left")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/quality_curve", help="where the schedules stay")
    parser.add_argument("--chunks", type=int, default=5, help="chunks of 512 tokens from each text")
    parser.add_argument("-t", "--threads", type=int)
    args = parser.parse_args()

    engine = pymoe.load(args.model, threads=args.threads)._engine()
    if args.speeds:
        results = json.loads(RESULTS.read_text("utf-8")) | {"speeds": time_schedules(engine, args.folder)}
    else:
        prose, library = read_text(args.prose), Path(sysconfig.get_path("stdlib"))
        texts = {"Prose": prose[len(prose) // 2 :], "Code": "".join(read_text(library / f"{m}.py") for m in MODULES)}
        args.folder.mkdir(parents=True, exist_ok=True)
        schedules = tuned_schedules(engine, args.folder)
        quality = {title: score(engine, schedules, text, args.chunks) for title, text in texts.items()}
        results = {"version": VERSION, "model": engine.identity["name"], "quality": quality}
    publish(results)
    print(table(results))


if __name__ == "__main__":
    main()
