"""Running tokens with taps, and gathering what the taps receive."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np

from pymoe.engine.engine import Engine
from pymoe.engine.patching import kinds_of_names, site_of
from pymoe.engine.picks import widened
from pymoe.engine.steering import Steering
from pymoe.engine.step import Taps
from pymoe.engine.stretches import Picture
from pymoe.errors import InputError, ModelError
from pymoe.generation.generator import Generator
from pymoe.generation.request import Request
from pymoe.graph.values import Graph, Mixture
from pymoe.schedules.schedule import Schedule
from pymoe.tracing.trace import Trace


def record_values(
    engine: Engine, ids: Sequence[int], patterns: str | Iterable[str], steering: Steering
) -> dict[str, np.ndarray]:
    runner, taps = engine.runner, Taps(_matching(engine.graph, patterns))
    runner.evaluate(runner.steer(runner.context(steering.schedule), steering.stretches(ids)), ids, 0, taps)
    values = {name: np.concatenate(taps.values.pop(name)) for name in taps.names}
    return {name: value[:, 0] if value.shape[1] == 1 else value for name, value in values.items()}


def record_trace(
    generator: Generator,
    prompt: list[int],
    pictures: Sequence[tuple[int, Picture]],
    schedule: Schedule,
    request: Request,
    ctx_size: int,
) -> Trace:
    engine = generator.engine
    runner, mixtures = engine.runner, engine.graph.mixtures
    if not mixtures:
        raise ModelError(f"{engine.file.path} has no experts, so there is no routing to trace")
    runner.check_ids(prompt)
    stretches = generator.steering(request, schedule).stretches(prompt, pictures=pictures)
    context = runner.steer(runner.context(schedule), stretches)
    taps, tokens = Taps([f"blk.{layer}.router" for layer in mixtures], routing=True), list(prompt)
    if request.max_tokens != 0:
        tokens += generator.resume(context, prompt, stretches, request, ctx_size, taps).tokens
    if rest := tokens[len(context) :]:  # generation does not evaluate its last token
        runner.evaluate(context, rest, 0, taps)

    parts = [(stretch.schedule, slice(stretch.start, end)) for stretch, end in stretches.parts(len(tokens))]
    images = [(start, start + picture.length) for start, picture in pictures]
    trace = Trace(engine.identity["name"], tokens, _pieces(engine, tokens), len(prompt), {}, {}, {}, {}, images=images)
    for (layer, mixture), name in zip(mixtures.items(), taps.names, strict=True):
        count = max(each[layer] for each, _ in parts)
        experts, weights = _joined(taps.experts[layer], count, -1), _joined(taps.weights[layer], count, 0)
        # A selection bias ranks experts without entering their weights, so the router's order may be another.
        order = np.argsort(-weights, axis=1, kind="stable")
        experts = trace.experts[layer] = np.take_along_axis(experts, order, axis=1)
        trace.weights[layer] = np.take_along_axis(weights, order, axis=1)
        logits = trace.router_logits[layer] = np.concatenate(taps.values.pop(name))[:, 0]
        scored = [_scores(mixture, logits[rows], each.banned.get(layer, ())) for each, rows in parts]
        scores = trace.all_scores[layer] = np.concatenate(scored, dtype=np.float32)
        trace.scores[layer] = np.where(experts >= 0, np.take_along_axis(scores, experts, axis=1), np.float32(0))
        bias = mixture.route.inputs[1]
        trace.selection_bias[layer] = (
            bias.op.options["array"][0].copy() if bias else np.zeros(mixture.experts, np.float32)
        )
    return trace


def _matching(graph: Graph, patterns: str | Iterable[str]) -> list[str]:
    """Experts are many, and each is run apart, so only a pattern that has `.expert.` in it matches theirs."""
    wanted = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    if not wanted or not all(isinstance(pattern, str) for pattern in wanted):
        raise InputError(f"the patterns are {patterns!r:.60}; expected a string such as 'blk.*.out', or several")
    experts = []
    if any(".expert." in pattern for pattern in wanted):
        experts = [f"blk.{layer}.expert.{id}" for layer, each in graph.mixtures.items() for id in range(each.experts)]
    found: set[str] = set()
    for pattern in wanted:
        names = [name for name in (experts if ".expert." in pattern else graph.names) if fnmatchcase(name, pattern)]
        if not names:
            if not {*"*?["} & {*pattern}:
                site_of(graph, pattern)  # which says what is wrong with the name
            raise InputError(f"no value's name matches {pattern!r:.60}; the model has {kinds_of_names(graph)}")
        found.update(names)
    return [name for name in (*graph.names, *experts) if name in found]


def _joined(steps: list[np.ndarray], count: int, padding: int) -> np.ndarray:
    """Each step is only as wide as its tokens needed. Tokens that a schedule spares may need more than its count."""
    count = max(count, *(step.shape[1] for step in steps))
    return np.concatenate([widened(step, count, padding) for step in steps])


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
