"""Timing our own engine as llama-bench times its: random token ids, no sampling, and a warm-up first."""

import random
import time

from pymoe.benchmark.plan import Case
from pymoe.engine.cache import Context
from pymoe.engine.engine import Engine
from pymoe.schedules.schedule import Schedule


class Stopwatch:
    """Times cases on one model, under one schedule. The context of each depth is filled once, and then forked."""

    def __init__(self, engine: Engine, schedule: Schedule) -> None:
        self.engine, self.runner, self.schedule = engine, engine.runner, schedule
        self._filled: dict[int, Context] = {}
        self._random = random.Random(0)
        engine.placement.wait_until_loaded()

    def warm_up(self, case: Case) -> None:
        self.seconds(case._replace(n_prompt=min(case.n_prompt, self.runner.batch_tokens), n_gen=min(case.n_gen, 1)))

    def seconds(self, case: Case) -> float:
        context, ids = self._context(case.n_depth).fork(), self._ids(case.tokens)
        start = time.perf_counter()
        for step in [ids] if case.n_prompt else ([token] for token in ids):
            self.runner.evaluate(context, step)
        return time.perf_counter() - start

    def _context(self, depth: int) -> Context:
        if depth not in self._filled:
            context = self.runner.context(self.schedule)
            if depth:
                self.runner.evaluate(context, self._ids(depth))
            self._filled[depth] = context
        return self._filled[depth]

    def _ids(self, count: int) -> list[int]:
        return self._random.choices(range(self.runner.vocab_size), k=count)
