"""Finding the routing that strays least from the trained one at a given cost.

Each layer's output error is known for every rule. A probe turns that into KL divergence, the sum over layers is
minimised, and the result is run, since under it neither the errors nor the costs add up quite as they did apart.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate, pairwise

import numpy as np

from pymoe.engine.engine import Engine
from pymoe.errors import InputError
from pymoe.progress import progress_bar
from pymoe.quality.calibration import spread
from pymoe.quality.frontier import Choice, Frontier
from pymoe.quality.layer_errors import Picks, joined, survey
from pymoe.quality.perplexity import Quality, measure
from pymoe.quality.probes import probe_divergences
from pymoe.schedules.schedule import Schedule

#: Every later token attends to the first, whose activations are a thousand times the usual and easily upset.
SPARED = 1
_PROBE_CHUNKS, _PROBE_TOKENS = 6, 128
#: Floors are tried that leave this many evenly spaced means between one expert and the trained count.
_FLOORS = 56
_LIMIT_ROUNDS, _LIMIT_CHUNKS = 4, 8


def check_budget(budget: float, engine: Engine) -> None:
    mixtures = engine.graph.mixtures.values()
    if not any(mixture.count and mixture.fixed is None for mixture in mixtures):
        raise InputError("the model has no routed experts whose number can change, so there is nothing to tune")
    most = sum(m.limit * m.expert_bytes for m in mixtures) / sum(m.count * m.expert_bytes for m in mixtures)
    if not 0 < budget <= most:
        raise InputError(f"the budget is {budget:g}; expected a share of the expert bytes, above 0 and up to {most:g}")


class Tuner:
    """Measures a model once, for any number of searches. Costs are shares of the trained routing's expert bytes.

    Counts above the trained ones only add to the divergence, so they are measured only if `most_cost` is above 1.
    Every schedule that it gives has the `prompt` schedule, so costs and divergences are then those of the reply.
    """

    def __init__(
        self,
        engine: Engine,
        chunks: list[list[int]],
        most_cost: float = 1,
        progress: bool = False,
        prompt: Schedule | None = None,
    ) -> None:
        check_budget(most_cost, engine)
        self.engine, self._chunks, self._progress, self._prompt = engine, chunks, progress, prompt
        mixtures = engine.graph.mixtures
        self.trained = Schedule(mixtures[n].count if n in mixtures else 0 for n in range(engine.config.layer_count))
        self._trained_bytes = sum(mixture.count * mixture.expert_bytes for mixture in mixtures.values())
        depths = {
            layer: min(math.ceil(mixture.count * most_cost) + 1, mixture.limit) if most_cost > 1 else mixture.count
            for layer, mixture in mixtures.items()
            if mixture.count and mixture.fixed is None
        }
        self._picks = self._survey(depths)
        self._sensitivities = self._probe()
        self._sizes = {layer: picks.fit_sizes() for layer, picks in self._picks.items()}
        self._frontiers: dict[bool, Frontier] = {}

    def frontier(self, static: bool = False) -> Frontier:
        """With `static`, a layer has a count alone: no floor, and no sizes to rank by."""
        if static not in self._frontiers:
            mixtures = {layer: mixture for layer, mixture in self.engine.graph.mixtures.items() if mixture.count}
            self._frontiers[static] = Frontier(
                {layer: self._choices(layer, static) for layer in mixtures},
                {layer: mixture.expert_bytes / self._trained_bytes for layer, mixture in mixtures.items()},
            )
        return self._frontiers[static]

    def for_budget(self, budget: float, static: bool = False) -> Schedule:
        """The least divergence within the budget. A budget above 1 is spent, although that cannot lower it."""
        if budget > 1:
            return self._schedule(self.frontier(static=True).at_cost(budget, least=0.99 * budget), static=True)
        frontier = self.frontier(static)
        point = frontier.at_cost(budget)
        schedule = self._schedule(point, static)
        if not schedule.floors:
            return schedule
        # Routers see other inputs once the layers below have changed, and so more or fewer picks pass the floors.
        (quality,) = self._measure("checking the cost", self._chunks, [schedule])
        return self._schedule(frontier.at_cost(budget * frontier.costs[point] / self.cost(quality)), static)

    def for_limit(self, most_kl: float, static: bool = False) -> Schedule:
        """The cheapest schedule tried whose measured divergence is two standard errors below the limit."""
        frontier, aim, chunks = self.frontier(static), 0.8 * most_kl, spread(self._chunks, _LIMIT_CHUNKS)
        failed, passed, best = -1, len(frontier.costs), self.trained
        for _ in range(_LIMIT_ROUNDS):
            point = frontier.at_error(aim)
            if not failed < point < passed:
                break
            schedule = self._schedule(point, static)
            kl = self._measure("checking the limit", chunks, [self.trained, schedule])[1].kl_divergence
            bound = kl.value + 2 * kl.stderr
            if bound <= most_kl:
                passed, best = point, schedule
            else:
                failed = point
            if 0.9 * most_kl <= bound <= most_kl or bound <= 0:
                break
            aim = frontier.errors[point] * 0.95 * most_kl / bound
        return best

    def uniform(self, cost: float, rescale: bool = False) -> Schedule:
        """The same share of every layer's trained count. Where that is no whole number, layers alternate."""
        counts, mixtures = list(self.trained), self.engine.graph.mixtures
        shares = [cost * counts[layer] for layer in self._picks]
        # A few percent of the cost are not worth giving up a count that is the same everywhere.
        if all(abs(share - round(share)) <= 0.03 * share for share in shares):
            shares = [round(share) for share in shares]
        for layer, (before, after) in zip(self._picks, pairwise(accumulate(shares, initial=0.0)), strict=True):
            counts[layer] = min(round(after) - round(before), mixtures[layer].limit)
        return self.engine.rules.make(counts, rescale).with_prompt(self._prompt)

    def cost(self, quality: Quality) -> float:
        return quality.expert_bytes / self._trained_bytes

    def _survey(self, depths: dict[int, int]) -> dict[int, Picks]:
        parts = []
        with self._bar("measuring experts", len(self._chunks)) as advance:
            for chunk in self._chunks:
                parts.append(survey(self.engine.runner, self.trained, depths, chunk, SPARED))
                advance(1)
        return {layer: joined([part[layer] for part in parts]) for layer in depths}

    def _probe(self) -> dict[int, float]:
        """KL divergence for each unit of a layer's error. Probes cut deep, to stand well clear of rounding's noise."""
        counts = [max(count // 4, 1) if count > 1 else 0 for count in self.trained]
        changed, layers = Schedule(counts, rescale=True, spared=SPARED), list(self._picks)
        chunks = [chunk[:_PROBE_TOKENS] for chunk in spread(self._chunks, _PROBE_CHUNKS)]
        with self._bar("probing layers", len(chunks) * len(layers)) as advance:
            divergences = probe_divergences(self.engine.runner, chunks, self.trained, changed, layers, advance)
        return {
            layer: max(divergences[layer], 1e-12) / (picks.outcome(picks.weights, counts[layer])[1] + 1e-30)
            for layer, picks in self._picks.items()
        }

    def _choices(self, layer: int, static: bool) -> list[Choice]:
        trained = self.trained[layer]
        if layer not in self._picks:
            return [Choice(trained, 0, trained, 0)]
        picks = self._picks[layer]
        impacts = picks.weights if static else picks.impacts(self._sizes[layer])
        rules = [(count, 0.0) for count in range(impacts.shape[1] + 1)]
        if not static and trained > 1:
            droppable = np.sort(impacts[:, :trained])[:, :-1]
            floors = np.quantile(droppable, np.arange(1, _FLOORS) / _FLOORS)
            rules += [(trained, min(float(f"{floor:.4g}"), 1)) for floor in floors]
        outcomes = (picks.outcome(impacts, *rule) for rule in rules)
        return [
            Choice(*rule, experts, error * self._sensitivities[layer])
            for rule, (experts, error) in zip(rules, outcomes, strict=True)
        ]

    def _schedule(self, point: int, static: bool) -> Schedule:
        chosen = self.frontier(static).choices(point)
        changed = [layer for layer, choice in chosen.items() if choice.floor or choice.most != self.trained[layer]]
        return self.engine.rules.make(
            [chosen[layer].most if layer in chosen else 0 for layer in range(len(self.trained))],
            expert_rescale=bool(changed),
            expert_floor={layer: chosen[layer].floor for layer in changed},
            expert_size={layer: self._sizes[layer] for layer in changed if chosen[layer].most and not static},
            spared_tokens=SPARED if changed else 0,
        ).with_prompt(self._prompt)

    def _measure(self, label: str, chunks: list[list[int]], schedules: Sequence[Schedule]) -> list[Quality]:
        with self._bar(label, len(chunks)) as advance:
            return measure(self.engine.runner, chunks, schedules, advance)

    def _bar(self, label: str, total: int) -> AbstractContextManager[Callable[[int], object]]:
        return progress_bar(label, total, show=self._progress)
