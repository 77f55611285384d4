"""How well a model predicts a text, by llama-perplexity's method, and how far a routing strays from another."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pymoe.engine.cache import Context
from pymoe.engine.engine import Engine
from pymoe.engine.runner import Runner
from pymoe.engine.step import Taps
from pymoe.engine.stretches import Stretch, Stretches
from pymoe.errors import InputError
from pymoe.progress import progress_bar
from pymoe.schedules.schedule import Schedule
from pymoe.text.tokenizer import Tokenizer

#: The shortest chunk that scores a token with some context before it.
MIN_CHUNK = 4


@dataclass(frozen=True)
class Estimate:
    """A mean over tokens, and its standard error."""

    value: float
    stderr: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Estimate":
        spread = float(np.std(samples, ddof=1)) if len(samples) > 1 else math.nan
        return cls(float(np.mean(samples)), spread / math.sqrt(len(samples)))


@dataclass(frozen=True)
class Quality:
    #: How many tokens were scored.
    tokens: int
    perplexity: Estimate
    #: KL(reference, this) in nats, and the share of tokens at which both have the same favourite.
    kl_divergence: Estimate
    top1_agreement: Estimate
    #: Routed experts that really ran: their mean over tokens and layers, and their bytes for one token.
    #: Prompts that have a schedule of their own are left out.
    mean_experts: float
    expert_bytes: float
    chunks: int = 0
    #: The same figures for what it was compared with, if that is another model or routing.
    reference: "Quality | None" = None


def text_chunks(tokenizer: Tokenizer, text: str, size: int = 512, most: int | None = None) -> list[list[int]]:
    """The text's tokens in whole chunks of `size`. Where the model wants a BOS, it replaces each chunk's first."""
    if size < MIN_CHUNK:
        raise InputError(f"the context size is {size}; expected at least {MIN_CHUNK}")
    if most is not None and most < 1:
        raise InputError(f"the number of chunks is {most}; expected at least 1")
    enough = size * most if most else sys.maxsize
    ids = tokenizer.encode(text.removesuffix("\n"), parse_special=False, enough=enough)
    if len(ids) < size:
        raise InputError(f"the text is too short: it has {len(ids)} tokens, and one chunk takes {size}")
    bos = tokenizer.with_bos([])
    return [bos + ids[start + len(bos) : start + size] for start in range(0, len(ids) - size + 1, size)[:most]]


def compare(
    engine: Engine,
    schedules: Sequence[Schedule],
    theirs: tuple[Engine, Schedule],
    text: str,
    size: int,
    most: int | None,
    progress: bool,
) -> list[Quality]:
    """The quality of each schedule, with `theirs` as the reference. That runs only once."""
    chunks, other = text_chunks(engine.tokenizer, text, size, most), theirs[0]
    if other is not engine and (other.vocab_size != engine.vocab_size or not _share_tokens(engine, other)):
        raise InputError(f"{other.file.path} has another vocabulary, so its predictions cannot be compared")
    ours = [(engine, schedule) for schedule in schedules]
    runs = list(dict.fromkeys([theirs, *ours]))
    with progress_bar("perplexity", len(chunks), "chunk", progress) as advance:
        qualities = measure_runs([(each.runner, schedule) for each, schedule in runs], chunks, advance)
    found = dict(zip(runs, qualities, strict=True))
    return [replace(found[run], chunks=len(chunks), reference=None if run == theirs else found[theirs]) for run in ours]


def _share_tokens(*engines: Engine) -> bool:
    """Converters name and pad unused tokens differently, so only those with text count."""
    ours, theirs = ([e.tokenizer.token_bytes(id, special=False) for id in range(len(e.tokenizer))] for e in engines)
    return all(a == b or not (a and b) for a, b in zip(ours, theirs, strict=False))


def measure(
    runner: Runner,
    chunks: Sequence[Sequence[int]],
    schedules: Sequence[Schedule],
    advance: Callable[[int], object] | None = None,
) -> list[Quality]:
    """The quality of each schedule, with the first as the reference of all. `advance` hears of each chunk done."""
    return measure_runs([(runner, schedule) for schedule in schedules], chunks, advance)


def measure_runs(
    runs: Sequence[tuple[Runner, Schedule]],
    chunks: Sequence[Sequence[int]],
    advance: Callable[[int], object] | None = None,
    unscored: float = 0.5,
) -> list[Quality]:
    """As `measure`, for runs of several models. Each chunk starts from an empty context, and is scored but for the
    `unscored` share at its start. That part is the prompt, for a schedule that gives prompts their own.

    The runs go side by side, so only one step's logits of the reference and of one other exist at a time.
    """
    tallies, most_rows = [_Tally(*run) for run in runs], runs[0][0].logit_rows
    for chunk in chunks:
        first = int(unscored * len(chunk))
        contexts = [tally.read(chunk[:first]) for tally in tallies]
        for start in range(first, len(chunk) - 1, most_rows):  # the last token predicts nothing
            following = chunk[start + 1 : start + 1 + most_rows]
            ids = chunk[start : start + len(following)]
            reference = tallies[0].predict(contexts[0], ids, len(ids))
            tallies[0].score(reference, reference, following)
            for tally, context in zip(tallies[1:], contexts[1:], strict=True):
                tally.score(tally.predict(context, ids, len(ids)), reference, following)
        if advance:
            advance(1)
    return [tally.quality() for tally in tallies]


def prompted_context(runner: Runner, schedule: Schedule, prompt_length: int) -> Context:
    """An empty context, whose first tokens will be routed as the schedule's prompts are."""
    stretches = Stretches.of(schedule.prompt or schedule).then(Stretch(prompt_length, schedule))
    return runner.steer(runner.context(schedule), stretches)


class _Tally:
    """One schedule's figures, token by token."""

    def __init__(self, runner: Runner, schedule: Schedule) -> None:
        self.runner, self.schedule = runner, schedule
        self.losses: list[float] = []
        self.divergences: list[float] = []
        self.agreements: list[float] = []
        self.evaluated = 0
        self.picks = dict.fromkeys(runner.graph.mixtures, 0)

    def read(self, prompt: Sequence[int]) -> Context:
        """A context that holds the prompt. Under a schedule of its own, its experts are not counted."""
        context = prompted_context(self.runner, self.schedule, len(prompt))
        if prompt and self.schedule.prompt:
            self.runner.evaluate(context, prompt, 0)
        elif prompt:
            self.predict(context, prompt, 0)
        return context

    def predict(self, context: Context, ids: Sequence[int], scored: int) -> np.ndarray:
        """Log-probabilities, float32 [scored, vocabulary]."""
        taps = Taps(routing=True) if self.schedule.varies else None
        logits = self.runner.evaluate(context, ids, scored, taps)
        self.evaluated += len(ids)
        for layer in self.picks:
            if taps:
                self.picks[layer] += sum(int(np.count_nonzero(experts >= 0)) for experts in taps.experts[layer])
            else:
                self.picks[layer] += self.schedule[layer] * len(ids)
        for row in logits:  # a row at a time stays in the cache
            row -= row.max()
            row -= np.log(np.exp(row).sum())
        return logits

    def score(self, predicted: np.ndarray, reference: np.ndarray, following: Sequence[int]) -> None:
        for ours, theirs, token in zip(predicted, reference, following, strict=True):
            self.losses.append(-float(ours[token]))
            self.divergences.append(0 if predicted is reference else float((np.exp(theirs) * (theirs - ours)).sum()))
            self.agreements.append(float(predicted is reference or ours.argmax() == theirs.argmax()))

    def quality(self) -> Quality:
        loss, mixtures = Estimate.of(self.losses), self.runner.graph.mixtures
        with np.errstate(over="ignore"):
            perplexity = float(np.exp(loss.value))
        return Quality(
            len(self.losses),
            Estimate(perplexity, perplexity * loss.stderr),
            Estimate.of(self.divergences),
            Estimate.of(self.agreements),
            sum(self.picks.values()) / self.evaluated / max(len(mixtures), 1),
            sum(picks * mixtures[layer].expert_bytes for layer, picks in self.picks.items()) / self.evaluated,
        )
