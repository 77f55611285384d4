"""Timing our own engine as llama-bench times its: random token ids, no sampling, and a warm-up first."""

import random
import time

from pymoe.benchmark.plan import Case
from pymoe.engine.cache import Context
from pymoe.engine.engine import Engine
from pymoe.engine.step import Piece
from pymoe.schedules.schedule import Schedule


class Stopwatch:
    """Times cases on one model, under one schedule. Each context is filled to its depth once, and then forked."""

    def __init__(self, engine: Engine, schedule: Schedule) -> None:
        self.engine, self.runner, self.schedule = engine, engine.runner, schedule
        self._filled: dict[tuple[int, int], Context] = {}
        self._random = random.Random(0)
        engine.store.wait_until_loaded()

    def warm_up(self, case: Case) -> None:
        self.seconds(case._replace(n_prompt=min(case.n_prompt, self.runner.batch_tokens), n_gen=min(case.n_gen, 1)))

    def seconds(self, case: Case) -> float:
        contexts = [self._context(case.n_depth, number).fork() for number in range(case.n_parallel)]
        prompt, steps = self._ids(case.n_prompt), [self._ids(case.n_parallel) for _ in range(case.n_gen)]
        start = time.perf_counter()
        if prompt:
            self.runner.evaluate(contexts[0], prompt)
        for tokens in steps:
            self.runner.step([Piece(context, [token]) for context, token in zip(contexts, tokens, strict=True)])
        return time.perf_counter() - start

    def _context(self, depth: int, number: int) -> Context:
        """The sequences of a batch share no pages, which would let them share their reads of the cache."""
        if (depth, number) not in self._filled:
            context = self.runner.context(self.schedule)
            if depth:
                self.runner.evaluate(context, self._ids(depth))
            self._filled[depth, number] = context
        return self._filled[depth, number]

    def _ids(self, count: int) -> list[int]:
        return self._random.choices(range(self.runner.vocab_size), k=count)
