"""Running tokens with taps, and gathering what the taps receive."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np

from pymoe.engine.engine import Engine
from pymoe.engine.step import Taps
from pymoe.errors import InputError, ModelError
from pymoe.generation.generator import Generator
from pymoe.generation.request import Request
from pymoe.graph.values import Mixture
from pymoe.schedules.schedule import Schedule
from pymoe.tracing.trace import Trace


def record_values(
    engine: Engine, ids: Sequence[int], patterns: str | Iterable[str], schedule: Schedule
) -> dict[str, np.ndarray]:
    taps = Taps(_matching(engine.graph.names, patterns))
    engine.runner.evaluate(engine.runner.context(schedule), ids, 0, taps)
    values = {name: np.concatenate(taps.values.pop(name)) for name in taps.names}
    return {name: value[:, 0] if value.shape[1] == 1 else value for name, value in values.items()}


def record_trace(generator: Generator, prompt: list[int], schedule: Schedule, request: Request, ctx_size: int) -> Trace:
    engine = generator.engine
    runner, mixtures = engine.runner, engine.graph.mixtures
    if not mixtures:
        raise ModelError(f"{engine.file.path} has no experts, so there is no routing to trace")
    runner.check_ids(prompt)
    context, taps = runner.context(schedule), Taps([f"blk.{layer}.router" for layer in mixtures], routing=True)
    tokens = prompt + (
        generator.resume(context, prompt, request, ctx_size, taps).tokens if request.max_tokens != 0 else []
    )
    if rest := tokens[len(context) :]:  # generation does not evaluate its last token
        runner.evaluate(context, rest, 0, taps)

    trace = Trace(engine.identity["name"], tokens, _pieces(engine, tokens), len(prompt), {}, {}, {}, {})
    for (layer, mixture), name in zip(mixtures.items(), taps.names, strict=True):
        experts = _joined(taps.experts[layer], schedule[layer], -1)
        weights = _joined(taps.weights[layer], schedule[layer], 0)
        # A selection bias ranks experts without entering their weights, so the router's order may be another.
        order = np.argsort(-weights, axis=1, kind="stable")
        experts = trace.experts[layer] = np.take_along_axis(experts, order, axis=1)
        trace.weights[layer] = np.take_along_axis(weights, order, axis=1)
        logits = trace.router_logits[layer] = np.concatenate(taps.values.pop(name))[:, 0]
        scores = trace.all_scores[layer] = _scores(mixture, logits, schedule.banned.get(layer, ())).astype(np.float32)
        trace.scores[layer] = np.where(experts >= 0, np.take_along_axis(scores, experts, axis=1), np.float32(0))
        bias = mixture.route.inputs[1]
        trace.selection_bias[layer] = (
            bias.op.options["array"][0].copy() if bias else np.zeros(mixture.experts, np.float32)
        )
    return trace


def _matching(names: Mapping[str, object], patterns: str | Iterable[str]) -> list[str]:
    wanted = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    if not wanted or not all(isinstance(pattern, str) for pattern in wanted):
        raise InputError(f"the patterns are {patterns!r:.60}; expected a string such as 'blk.*.out', or several")
    for pattern in wanted:
        if not any(fnmatchcase(name, pattern) for name in names):
            kinds = dict.fromkeys(f"blk.*.{name.split('.', 2)[2]}" if name[:4] == "blk." else name for name in names)
            raise InputError(f"no value's name matches {pattern!r:.60}; the model has {', '.join(kinds)}")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in wanted)]


def _joined(steps: list[np.ndarray], count: int, padding: int) -> np.ndarray:
    """Each step is only as wide as its tokens needed. Tokens that a schedule spares may need more than its count."""
    count = max(count, *(step.shape[1] for step in steps))
    return np.concatenate([np.pad(s, ((0, 0), (0, count - s.shape[1])), constant_values=padding) for s in steps])


def _scores(mixture: Mixture, logits: np.ndarray, banned: Sequence[int]) -> np.ndarray:
    allowed = logits.astype(np.float64)
    allowed[:, list(banned)] = -np.inf
    with np.errstate(all="ignore"):  # a layer that runs no expert may have banned them all
        if (scoring := mixture.route.options["scoring"]) != "softmax":
            return 1 / (1 + np.exp(-allowed)) if scoring == "sigmoid" else np.sqrt(np.logaddexp(0, allowed))
        powers = np.exp(allowed - allowed.max(axis=1, keepdims=True))
        return np.nan_to_num(powers / powers.sum(axis=1, keepdims=True))


def _pieces(engine: Engine, tokens: Sequence[int]) -> list[str]:
    """Ids that have no text, in a padded table or a file without a vocabulary, are shown as numbers."""
    try:
        known, decoder = len(engine.tokenizer), engine.tokenizer.decoder(special=True)
    except ModelError:
        return [f"[{token}]" for token in tokens]
    pieces = [decoder.push(token) if token < known else f"[{token}]" for token in tokens]
    pieces[-1] += decoder.flush()
    return pieces
