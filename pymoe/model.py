"""The public face of a model."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pymoe.budget.choice import placement_for
from pymoe.engine.generation import Completion, Generation
from pymoe.engine.loaded import Engine
from pymoe.engine.placement import ExpertReads
from pymoe.engine.sampler import Sampling
from pymoe.engine.session_file import read_session
from pymoe.errors import PymoeError
from pymoe.schedules.rules import ExpertLayers, Experts, PerLayer
from pymoe.schedules.schedule import Schedule
from pymoe.session import Session, check_fit, token_list
from pymoe.sources import resolve
from pymoe.text.replies import Reply
from pymoe.tracing.recording import record_trace, record_values
from pymoe.tracing.trace import Trace

Stops = str | Iterable[str] | None


def load(
    source: str | os.PathLike[str],
    expert_layers: ExpertLayers | None = None,
    threads: int | None = None,
    override_kv: Mapping[str, Any] | None = None,
    memory_budget: int | str | None = None,
    *,
    ctx_size: int | None = None,
    cache_type_k: str = "i16",
    cache_type_v: str = "i16",
    prefer_resident: float = 0,
    progress: bool = False,
) -> "Model":
    """Open a GGUF file, a checkpoint folder or a Hub id. `progress` shows downloads and conversions on a terminal.

    Under a `memory_budget`, such as "4G", experts are read from the disk as they are picked. A model that does not fit
    gets one unless it is "off". `prefer_resident` then gives experts in memory that lead in the router's logits.
    """
    place = placement_for(memory_budget, prefer_resident)
    engine = Engine(resolve(source, progress), threads, override_kv, (cache_type_k, cache_type_v), place)
    return Model(engine, expert_layers, ctx_size)


class Model:
    """Made by `load`. Any number of threads may use it at once.

    Wherever a method takes `expert_layers`, that schedule stands in for the model's in this one call.
    """

    def __init__(self, engine: Engine, expert_layers: ExpertLayers | None = None, ctx_size: int | None = None) -> None:
        self._open_engine: Engine | None = engine
        self.path, self.architecture = engine.file.path, engine.config.architecture
        self.vocab_size, self.ctx_size = engine.vocab_size, engine.context_size(ctx_size)
        self.threads = engine.runner.workers.count
        self._schedule = engine.default_schedule if expert_layers is None else engine.rules.make(expert_layers)

    @property
    def schedule(self) -> Schedule:
        """One count for each block, 0 where there are no experts. Assign any form of schedule to change it."""
        return self._schedule

    @schedule.setter
    def schedule(self, expert_layers: ExpertLayers) -> None:
        self._schedule = self.make_schedule(expert_layers)

    @property
    def expert_reads(self) -> ExpertReads | None:
        """Under a memory budget, the `budget`, `hits`, `misses`, `hit_rate` and `bytes_read` so far. Otherwise None."""
        return copy.copy(self._engine().placement.reads)

    def make_schedule(
        self,
        expert_layers: ExpertLayers | None = None,
        *,
        rescale: bool | None = None,
        floor: PerLayer | None = None,
        ban: Experts | None = None,
        force: Experts | None = None,
    ) -> Schedule:
        """A checked schedule to pass as `expert_layers`: the given one, or the model's, with further rules.

        `rescale` keeps the routed output at its trained size. `floor` drops picks of less weight. `ban` and `force`
        map layers to experts that are never picked, and to those that every token runs.
        """
        base = self._schedule if expert_layers is None else expert_layers
        return self._engine().rules.make(base, rescale, floor, expert_ban=ban, expert_force=force)

    def tokenize(self, text: str, add_special: bool = True) -> list[int]:
        return self._engine().tokenizer.encode(text, add_special)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self._engine().tokenizer.decode(token_list(ids))

    def logits(self, ids: Iterable[int], expert_layers: ExpertLayers | None = None) -> np.ndarray:
        """float32 [len(ids), vocabulary], from an empty context."""
        tokens, runner = token_list(ids), self._engine().runner
        check_fit(len(tokens), self.ctx_size)
        return runner.evaluate(runner.context(self.make_schedule(expert_layers)), tokens, len(tokens))

    def trace(
        self,
        ids: str | Iterable[int],
        expert_layers: ExpertLayers | None = None,
        *,
        max_tokens: int | None = 0,
        stop: Stops = None,
        **sampling: Any,
    ) -> Trace:
        """The routing of a text or its ids, and of up to `max_tokens` more that are generated as by `generate`."""
        engine, schedule = self._engine(), self.make_schedule(expert_layers)
        tokens, settings = self._tokens(ids), Sampling.from_file(engine.metadata, **sampling)
        if max_tokens == 0:
            return record_trace(engine, tokens, schedule)
        generation = Generation(engine.tokenizer, tokens, settings, self.ctx_size, max_tokens, stop)
        return record_trace(engine, tokens, schedule, generation)

    def tap(
        self, ids: str | Iterable[int], patterns: str | Iterable[str], expert_layers: ExpertLayers | None = None
    ) -> dict[str, np.ndarray]:
        """The intermediate values whose names match a shell pattern, such as `blk.*.out`, from an empty context.

        Each is float32 [tokens, width], or [tokens, heads, width] where it has several heads.
        """
        return record_values(self._engine(), self._tokens(ids), patterns, self.make_schedule(expert_layers))

    def session(self, expert_layers: ExpertLayers | None = None, ctx_size: int | None = None) -> Session:
        size = self.ctx_size if ctx_size is None else self._engine().context_size(ctx_size)
        return Session(self._engine, self.make_schedule(expert_layers), size)

    def load_session(self, path: str | os.PathLike[str], ctx_size: int | None = None) -> Session:
        """A session as `Session.save` left it, with its schedule. It must come from this model, opened alike."""
        session = self.session(ctx_size=ctx_size)
        session._context = read_session(path, self._engine(), session.ctx_size)
        session.schedule = session._context.policy.schedule
        return session

    def generate(
        self,
        prompt: str | Iterable[int],
        max_tokens: int | None = None,
        *,
        stop: Stops = None,
        expert_layers: ExpertLayers | None = None,
        **sampling: Any,
    ) -> Completion:
        """Continue a text or its ids, with no chat template, until a stop, `max_tokens` or the end of the context.

        Sampling takes `temperature`, `top_k`, `top_p`, `min_p`, `repeat_penalty`, `repeat_last_n`,
        `presence_penalty`, `frequency_penalty`, `logit_bias` and `seed`.
        """
        generation, pieces = self._start(prompt, max_tokens, stop, expert_layers, sampling)
        for _ in pieces:
            pass
        return generation.completion()

    def stream(
        self,
        prompt: str | Iterable[int],
        max_tokens: int | None = None,
        *,
        stop: Stops = None,
        expert_layers: ExpertLayers | None = None,
        **sampling: Any,
    ) -> Iterator[str]:
        """As `generate`, in pieces of text as they become certain."""
        return filter(None, self._start(prompt, max_tokens, stop, expert_layers, sampling)[1])

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        max_tokens: int | None = None,
        *,
        stop: Stops = None,
        expert_layers: ExpertLayers | None = None,
        **sampling: Any,
    ) -> Reply:
        """The assistant's next message. Messages and tools are shaped as in the OpenAI API."""
        template = self._engine().template
        prompt = template.render(messages, tools)
        parser = template.reply_parser(prompt, tools)
        for text in self._start(prompt.ids, max_tokens, stop, expert_layers, sampling, special=True)[1]:
            parser.push(text)
        parser.finish()
        return parser.reply

    def close(self) -> None:
        """Let go of the file and the threads. A call that is under way in another thread finishes first."""
        self._open_engine = None

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pymoe.Model {self.architecture} from {str(self.path)!r}>"

    def _engine(self) -> Engine:
        if (engine := self._open_engine) is None:
            raise PymoeError("the model is closed")
        return engine

    def _tokens(self, text_or_ids: str | Iterable[int]) -> list[int]:
        tokens = self.tokenize(text_or_ids) if isinstance(text_or_ids, str) else token_list(text_or_ids)
        check_fit(len(tokens), self.ctx_size)
        return tokens

    def _start(
        self,
        prompt: str | Iterable[int],
        max_tokens: int | None,
        stop: Stops,
        expert_layers: ExpertLayers | None,
        sampling: Mapping[str, Any],
        special: bool = False,
    ) -> tuple[Generation, Iterator[str]]:
        engine = self._engine()
        ids = self.tokenize(prompt) if isinstance(prompt, str) else token_list(prompt)
        settings = Sampling.from_file(engine.metadata, **sampling)
        generation = Generation(engine.tokenizer, ids, settings, self.ctx_size, max_tokens, stop, special)
        engine.runner.check_ids(ids)
        context = engine.runner.context(self.make_schedule(expert_layers))
        return generation, generation.run(engine.runner, context)
