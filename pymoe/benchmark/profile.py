"""Where a case's time goes, from the clocks that the runtime keeps for its stages."""

import re
from collections import defaultdict
from itertools import chain
from typing import Any

import numpy as np

from pymoe.benchmark.plan import Case
from pymoe.benchmark.timing import Stopwatch
from pymoe.engine.costs import memory_cost, weight_cost
from pymoe.graph.stages import plan_stages
from pymoe.graph.values import WIDE_KINDS, Op

OUTSIDE = "outside the runtime"


def profile(watch: Stopwatch, case: Case, repetitions: int) -> dict[str, Any]:
    """Stages that do the same in different layers are added up. Times are for one repetition."""
    runner, schedule = watch.runner, watch.schedule
    watch.warm_up(case)
    programs = [runner.program(runner.context(schedule).policy.max_k)]
    tail = set(plan_stages(runner.graph, runner.logits.op).tail)
    if not runner.has_whole_head:  # then the head's share runs as a program of its own
        programs.append(head := runner.head.product.program)
        tail.update(*head.stages)
    for program in programs:
        program.take_timings()
    whole = sum(watch.seconds(case) for _ in range(repetitions)) / repetitions
    timings = np.concatenate([program.take_timings() for program in programs]) / [1e9, 1e9, 1] / repetitions

    steps = case.n_gen or -(-case.n_prompt // runner.batch_tokens)
    totals: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(4))
    for stage, (seconds, serial, _) in zip(chain(*(program.stages for program in programs)), timings, strict=True):
        work = np.zeros(2)
        for op in stage:
            tokens = 1 if case.n_prompt and op in tail else case.tokens  # a prompt wants only its last logits
            work += tokens * np.add(weight_cost(op, schedule), memory_cost(op, runner.storage.layout, case.positions))
        totals[stage_label(stage)] += [seconds, serial, *work]
    outside = max(whole - timings[:, 0].sum(), 0)
    totals[OUTSIDE] += [outside, outside, 0, 0]

    operations = [
        {
            "operation": label,
            "seconds": seconds,
            "share": seconds / whole,
            "serial_share": serial / whole,
            # In prefill, tokens share each read.
            "bytes_per_second": read / seconds if case.n_gen and multiply_adds and seconds else None,
            "multiply_adds_per_second": multiply_adds / seconds if multiply_adds and seconds else None,
        }
        for label, (seconds, serial, read, multiply_adds) in sorted(totals.items(), key=lambda item: -item[1][0])
    ]
    return {
        "seconds": whole,
        "serial_share": (timings[:, 1].sum() + outside) / whole,
        "barriers_per_layer": timings[:, 2].sum() / steps / len(schedule),
        "operations": operations,
    }


def stage_label(stage: list[Op]) -> str:
    if stage[0].kind not in WIDE_KINDS:
        return f"rows: {' '.join(dict.fromkeys(op.kind.name.lower() for op in stage))}"
    names = (name for op in stage for name in [matrix.name for matrix in op.matrices] or [op.kind.name.lower()])
    return " ".join(dict.fromkeys(re.sub(r"^blk\.\d+\.|\.weight$", "", name) for name in names))
