"""The public face of a model."""

import copy
import math
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pymoe.adapters.choice import Lora
from pymoe.chat.values import Tools
from pymoe.engine.engine import Engine
from pymoe.engine.session_file import read_session
from pymoe.engine.steering import Patches, Replay, Steering
from pymoe.engine.store import ExpertReads
from pymoe.engine.stretches import Stretches
from pymoe.errors import InputError, PymoeError
from pymoe.files.sizes import parse_size
from pymoe.generation.drafts.sources import DraftSources
from pymoe.generation.generator import Generator, Text, token_list
from pymoe.generation.prefix_files import DEFAULT_BYTES, PrefixFiles
from pymoe.generation.request import Messages, Request, Stops, without
from pymoe.generation.sealed import Sealed
from pymoe.generation.stream import Stream, Texts, results
from pymoe.quality import calibration
from pymoe.quality.perplexity import Quality, compare
from pymoe.quality.prune import Pruning, prune
from pymoe.quality.report import Tuning, tune
from pymoe.results import Activity, Completion, Reply
from pymoe.retrieval import Retrieval
from pymoe.schedules.rules import ExpertLayers, Experts, PerExpert, PerLayer
from pymoe.schedules.schedule import Schedule
from pymoe.session import Session, check_fit
from pymoe.text.tokenizer import Tokenizer
from pymoe.tracing.recording import record_trace, record_values
from pymoe.tracing.trace import Trace, Traces

if TYPE_CHECKING:
    from pymoe.vision.sight import Sight


class Model(Sealed):
    """Made by `load`. Any number of threads may use it at once.

    Wherever a method takes `expert_layers`, that schedule stands in for the model's in this one call.
    `options` are the sampling settings and the others that docs/python.md lists.
    """

    path: Path
    architecture: str
    vocab_size: int
    threads: int
    #: The routing that the file gives, and for each block with experts, the most that a token can run.
    file_schedule: Schedule
    expert_limits: Mapping[int, int]
    #: The names of the LoRA adapters that it was loaded with. A call's `lora` is one of them, or False for none.
    adapters: tuple[str, ...]

    def __init__(
        self,
        engine: Engine,
        expert_layers: ExpertLayers | None = None,
        ctx_size: int | None = None,
        *,
        parallel: int | None = None,
        cache_ram: int | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_size: int | str | None = None,
        chat_template: str | None = None,
        drafts: DraftSources | None = None,
        find_sight: "Callable[[], Sight | None]" = lambda: None,
        reopen: "Callable[[], Model] | None" = None,
    ) -> None:
        """`reopen` loads the model again with the same settings. It is what a pickle holds."""
        cache_bytes = None if cache_ram is None else parse_size(cache_ram, "cache_ram", least=0)
        if cache_dir is None and cache_dir_size is not None:
            raise InputError("cache_dir_size is given without cache_dir")
        disk_bytes = DEFAULT_BYTES if cache_dir_size is None else parse_size(cache_dir_size, "cache_dir_size")
        files = None if cache_dir is None else PrefixFiles(engine, cache_dir, disk_bytes)
        self._open: Generator | None = Generator(
            engine, parallel, cache_bytes, chat_template, drafts, files, find_sight
        )
        self._reopen, self._ctx_size = reopen, engine.context_size(ctx_size)
        vars(self).update(
            path=engine.file.path,
            architecture=engine.config.architecture,
            vocab_size=engine.vocab_size,
            threads=engine.runner.workers.count,
            file_schedule=engine.file_schedule,
            adapters=engine.adapters.names,
            expert_limits={layer: mixture.limit for layer, mixture in engine.graph.mixtures.items()},
        )
        self._schedule = engine.default_schedule if expert_layers is None else engine.rules.make(expert_layers)

    @property
    def schedule(self) -> Schedule:
        """One count for each block, 0 where there are no experts. Assign any form of schedule to change it."""
        return self._schedule

    @schedule.setter
    def schedule(self, expert_layers: ExpertLayers) -> None:
        self._schedule = self.make_schedule(expert_layers)

    @property
    def ctx_size(self) -> int:
        """The most tokens in a context. Assign another number to change it for later calls."""
        return self._ctx_size

    @ctx_size.setter
    def ctx_size(self, ctx_size: int) -> None:
        self._ctx_size = self._engine().context_size(ctx_size)

    @property
    def engine(self) -> Engine:
        """For pymoe's own commands. It is no part of the public interface."""
        return self._engine()

    @property
    def generator(self) -> Generator:
        """As `engine`, no part of the public interface."""
        return self._generator()

    @property
    def expert_reads(self) -> ExpertReads | None:
        """Under a memory budget, the `budget`, `hits`, `misses`, `hit_rate` and `bytes_read` so far. Otherwise None."""
        return copy.copy(self._engine().store.reads)

    @property
    def activity(self) -> Activity:
        return self._generator().scheduler.activity

    @property
    def tokenizer(self) -> Tokenizer:
        return self._engine().tokenizer

    @property
    def chat_template(self) -> str:
        return self._generator().template.source()

    def make_schedule(
        self,
        expert_layers: ExpertLayers | None = None,
        *,
        rescale: bool | None = None,
        floor: PerLayer | None = None,
        ban: Experts | None = None,
        force: Experts | None = None,
        gain: PerLayer | None = None,
        bias: PerExpert | None = None,
        expert_gain: PerExpert | None = None,
        prompt_expert_layers: ExpertLayers | None = None,
    ) -> Schedule:
        """A checked schedule to pass as `expert_layers`: the given one, or the model's, with further rules.

        `rescale` keeps the routed output at its trained size. It is the default where counts or floors are given by
        hand, and False gives plain top-k; a `Schedule` or a schedule file keeps its own. `floor` drops picks of less
        weight. `ban` and `force` map layers to experts that are never picked, and to those that every token runs.
        `gain` scales a layer's weights. `bias` and `expert_gain` map layers, and then experts, to what is added to an
        expert's router logit for the ranking alone, and to a factor on its final weight. With
        `prompt_expert_layers`, prompts have that schedule, under all these rules but the floor.
        """
        base = self._schedule if expert_layers is None else expert_layers
        return self._engine().rules.make(
            base,
            rescale,
            floor,
            gain,
            ban,
            force,
            expert_bias=bias,
            expert_gains=expert_gain,
            prompt_schedule=prompt_expert_layers,
        )

    def tokenize(self, text: str, add_special: bool = True) -> list[int]:
        return self.tokenizer.encode(text, add_special)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(token_list(ids))

    def logits(
        self,
        ids: Iterable[int],
        expert_layers: ExpertLayers | None = None,
        *,
        add: Patches | None = None,
        replace: Patches | None = None,
        replay: Replay = None,
        lora: Lora = None,
    ) -> np.ndarray:
        """float32 [len(ids), vocabulary], from an empty context.

        `add` and `replace` patch the values that `tap` reads. With `replay`, each token runs a trace's experts.
        """
        tokens, runner = token_list(ids), self._engine().runner
        check_fit(len(tokens), self.ctx_size)
        steering = self._steering(expert_layers, lora, add, replace, replay)
        context = runner.steer(runner.context(steering.schedule), steering.stretches(tokens))
        return runner.evaluate(context, tokens, len(tokens))

    def embed(
        self,
        texts: Iterable[Text],
        expert_layers: ExpertLayers | None = None,
        *,
        dimensions: int | None = None,
        pooling: str | None = None,
        truncate: bool = False,
        lora: Lora = None,
    ) -> np.ndarray:
        """float32 [texts, width], each of length 1. They are pooled as the model says, unless `pooling` does.

        `dimensions` keeps the first so many. A text that is longer than `ctx_size` is refused, or cut with `truncate`.
        """
        given = [text if isinstance(text, str) else token_list(text) for text in _listed(texts, "texts")]
        return self.retrieval(expert_layers, truncate, lora).embed(given, pooling, dimensions)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        expert_layers: ExpertLayers | None = None,
        *,
        truncate: bool = False,
        lora: Lora = None,
    ) -> list[float]:
        """For each document in order, the logit of its answering the query. Higher is better."""
        documents = _listed(documents, "documents")
        for text in (text for text in (query, *documents) if not isinstance(text, str)):
            raise InputError(f"the query or a document is {text!r:.60}; expected a string")
        return self.retrieval(expert_layers, truncate, lora).rerank(query, documents)

    def retrieval(self, expert_layers: ExpertLayers | None, truncate: bool, lora: Lora) -> Retrieval:
        """As `engine`, no part of the public interface."""
        return Retrieval(self._engine(), self._steering(expert_layers, lora), self.ctx_size, truncate)

    def score(
        self,
        context: Text,
        continuations: Iterable[Text],
        expert_layers: ExpertLayers | None = None,
        *,
        prompt_expert_layers: ExpertLayers | None = None,
        add: Patches | None = None,
        replace: Patches | None = None,
        cache_prompt: bool = True,
        cache_salt: str | None = None,
        lora: Lora = None,
    ) -> list[float]:
        """The summed log-probability of each continuation. The context is evaluated once, as a prompt."""
        if not (start := self._tokens(context)):
            raise InputError("the context has no tokens, so nothing predicts a continuation's first")
        generator, texts = self._generator(), _listed(continuations, "continuations")
        prompts = [start + generator.ids(text, self.ctx_size, continues=True) for text in texts]
        request = Request(
            max_tokens=0,
            score_from=len(start),
            prompt_expert_layers=prompt_expert_layers,
            add=add,
            replace=replace,
            cache_prompt=cache_prompt,
            cache_salt=cache_salt,
            lora=lora,
        )
        streams = generator.complete(prompts, request, self.make_schedule(expert_layers), self.ctx_size, len(start))
        results(streams)
        return [math.fsum(token.logprob for token in stream.prompt_logprobs) for stream in streams]

    def trace(
        self,
        ids: Text | Messages,
        expert_layers: ExpertLayers | None = None,
        *,
        max_tokens: int | None = 0,
        stop: Stops = None,
        **options: Any,
    ) -> Trace:
        """The routing of a text, its ids or a conversation, and of up to `max_tokens` more that are generated."""
        options = without(options, "n", "score_from", "logprobs", "top_logprobs", "return_routed_experts")
        given: Any = ids
        is_chat = isinstance(given, list | tuple) and any(isinstance(each, Mapping) for each in given[:1])
        request = Request.of(options | {"max_tokens": max_tokens, "stop": stop}, is_chat)
        generator, schedule = self._generator(), self.make_schedule(expert_layers)
        prompt = generator.render(given, request, self.ctx_size) if is_chat else None
        tokens, pictures = self._tokens(prompt.ids if prompt else given), prompt.pictures if prompt else ()
        return record_trace(generator, tokens, pictures, schedule, request, self.ctx_size)

    def trace_many(self, texts: Iterable[Text], expert_layers: ExpertLayers | None = None, **options: Any) -> Traces:
        return Traces(self.trace(text, expert_layers, **options) for text in _listed(texts, "texts"))

    def tap(
        self,
        ids: Text,
        patterns: str | Iterable[str],
        expert_layers: ExpertLayers | None = None,
        *,
        add: Patches | None = None,
        replace: Patches | None = None,
        replay: Replay = None,
        lora: Lora = None,
    ) -> dict[str, np.ndarray]:
        """The intermediate values whose names match a shell pattern, such as `blk.*.out`, from an empty context.

        Each is float32 [tokens, width], or [tokens, heads, width] where it has several heads. Patches show in them.
        """
        steering = self._steering(expert_layers, lora, add, replace, replay)
        return record_values(self._engine(), self._tokens(ids), patterns, steering)

    def session(
        self, expert_layers: ExpertLayers | None = None, ctx_size: int | None = None, *, lora: Lora = None
    ) -> Session:
        """An empty sequence, to add tokens to. Its adapter is fixed."""
        engine, schedule = self._engine(), self.make_schedule(expert_layers)
        engine.runner.refuse_encoder()
        context, adapter = engine.runner.context(schedule), engine.adapters.key(lora)
        return Session(
            self._generator, context, Stretches.of(schedule, adapter), schedule, adapter, self._size(ctx_size)
        )

    def load_session(self, path: str | os.PathLike[str], ctx_size: int | None = None) -> Session:
        """A session as `Session.save` left it, with its routing. It must come from this model, opened alike."""
        return Session(self._generator, *read_session(path, self._engine(), self._size(ctx_size)), self._size(ctx_size))

    def submit(
        self,
        prompts: Iterable[Text] | None = None,
        *,
        conversations: Iterable[Messages] | None = None,
        expert_layers: ExpertLayers | None = None,
        **options: Any,
    ) -> list[Stream]:
        """Begin `n` replies to each prompt, or to each conversation. Every call that generates is a view of this."""
        if (prompts is None) == (conversations is None):
            raise InputError("expected either prompts or conversations")
        generator, schedule = self._generator(), self.make_schedule(expert_layers)
        request = Request.of(options, is_chat=prompts is None)
        if prompts is None:
            return generator.answer(_listed(conversations, "conversations"), request, schedule, self.ctx_size)
        return generator.complete(_listed(prompts, "prompts"), request, schedule, self.ctx_size)

    def generate(
        self,
        prompt: Text,
        max_tokens: int | None = None,
        *,
        stop: Stops = None,
        expert_layers: ExpertLayers | None = None,
        **options: Any,
    ) -> Completion:
        """Continue a text or its ids, with no chat template, until a stop, `max_tokens` or the end of the context."""
        return self.generate_many([prompt], max_tokens, stop=stop, expert_layers=expert_layers, **_one(options))[0]

    def stream(
        self,
        prompt: Text,
        max_tokens: int | None = None,
        *,
        stop: Stops = None,
        expert_layers: ExpertLayers | None = None,
        **options: Any,
    ) -> Texts:
        """As `generate`, in pieces of text as they become certain."""
        options = _one(options) | {"max_tokens": max_tokens, "stop": stop, "expert_layers": expert_layers}
        return Texts(self.submit([prompt], **options)[0])

    def generate_many(self, prompts: Iterable[Text], max_tokens: int | None = None, **options: Any) -> list[Completion]:
        return results(self.submit(prompts, max_tokens=max_tokens, **without(options, "score_from")))

    async def agenerate(self, prompt: Text, max_tokens: int | None = None, **options: Any) -> Completion:
        """As `generate`. Cancelling the task ends the reply."""
        return await self._aside(prompts=[prompt], max_tokens=max_tokens, **_one(options))

    def chat(
        self,
        messages: Messages,
        tools: Tools | None = None,
        max_tokens: int | None = None,
        *,
        stop: Stops = None,
        expert_layers: ExpertLayers | None = None,
        **options: Any,
    ) -> Reply:
        """The assistant's next message. Messages and tools are shaped as in the OpenAI API."""
        return self.chat_many([messages], tools, max_tokens, stop=stop, expert_layers=expert_layers, **_one(options))[0]

    def stream_chat(
        self, messages: Messages, tools: Tools | None = None, max_tokens: int | None = None, **options: Any
    ) -> Stream:
        return self.submit(conversations=[messages], tools=tools, max_tokens=max_tokens, **without(options, "n"))[0]

    def chat_many(
        self,
        conversations: Iterable[Messages],
        tools: Tools | None = None,
        max_tokens: int | None = None,
        **options: Any,
    ) -> list[Reply]:
        options = without(options, "score_from")
        return results(self.submit(conversations=conversations, tools=tools, max_tokens=max_tokens, **options))

    async def achat(
        self, messages: Messages, tools: Tools | None = None, max_tokens: int | None = None, **options: Any
    ) -> Reply:
        """As `chat`. Cancelling the task ends the reply."""
        return await self._aside(conversations=[messages], tools=tools, max_tokens=max_tokens, **_one(options))

    def apply_template(self, messages: Messages, tools: Tools | None = None, **options: Any) -> list[int]:
        """The ids of the prompt that `chat` would answer."""
        return self._generator().render(messages, Request.of(options | {"tools": tools}, is_chat=True), None).ids

    def perplexity(
        self,
        text: str,
        expert_layers: ExpertLayers | None = None,
        *,
        prompt_expert_layers: ExpertLayers | None = None,
        against: "Model | ExpertLayers | None" = None,
        ctx_size: int = 512,
        chunks: int | None = None,
        progress: bool = False,
    ) -> Quality:
        """How well the model predicts a text, and how far it strays from another model or schedule.

        That is the file's own routing unless `against` names one. The second half of each chunk is scored, and the
        first is its prompt.
        """
        other = against if isinstance(against, Model) else self
        base = other.schedule if other is against else self.file_schedule if against is None else against
        theirs = other._engine(), other.make_schedule(base)  # type: ignore[arg-type]
        ours = self.make_schedule(expert_layers, prompt_expert_layers=prompt_expert_layers)
        return compare(self._engine(), [ours], theirs, text, ctx_size, chunks, progress)[0]

    def tune(
        self,
        text: str | None = None,
        *,
        budget: float | None = None,
        max_kl: float | None = None,
        static: bool = False,
        prompt_expert_layers: ExpertLayers | None = None,
        ctx_size: int = calibration.CHUNK_TOKENS,
        chunks: int = calibration.MOST_CHUNKS,
        progress: bool = False,
    ) -> Tuning:
        """The schedule that strays least for a `budget` share of the expert bytes, or the cheapest within `max_kl`.

        With `prompt_expert_layers`, both are those of replies to prompts that are read so, and the schedule holds both.
        """
        prompt = None if prompt_expert_layers is None else self.make_schedule(prompt_expert_layers)
        return tune(self._engine(), text, budget, max_kl, static, ctx_size, chunks, progress, prompt)

    def prune(
        self,
        text: str,
        keep: int,
        path: str | os.PathLike[str],
        *,
        ctx_size: int = 512,
        chunks: int | None = 32,
        progress: bool = False,
    ) -> Pruning:
        """Write a copy with only the `keep` experts of each layer that the text needs most."""
        return prune(self._engine(), self._schedule, text, keep, path, ctx_size, chunks, progress)

    def check_file(self) -> None:
        """Raise `ModelError` if the model runs under a memory budget and its file has changed."""
        self._engine().store.check_file()

    def close(self) -> None:
        """Let go of the file and the threads. A call that is under way in another thread finishes first.

        It waits until the prefixes that are on their way to `cache_dir` have been written.
        """
        generator, self._open = self._open, None
        if generator and generator.reuse.files:
            generator.reuse.files.flush()

    def __copy__(self) -> "Model":
        """A model with a schedule and a context size of its own. The two share weights, threads and caches."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: object) -> "Model":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the settings, and opens the file again."""
        if self._reopen is None:
            raise PymoeError("only a model that `load` opened can be pickled")
        return self._reopen, (), {"_schedule": self._schedule, "_ctx_size": self._ctx_size}

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pymoe.Model {self.architecture} from {str(self.path)!r}>"

    def _generator(self) -> Generator:
        if (generator := self._open) is None:
            raise PymoeError("the model is closed")
        return generator

    def _engine(self) -> Engine:
        return self._generator().engine

    def _steering(
        self,
        expert_layers: ExpertLayers | None,
        lora: Lora,
        add: Patches | None = None,
        replace: Patches | None = None,
        replay: Replay = None,
    ) -> Steering:
        engine, schedule = self._engine(), self.make_schedule(expert_layers)
        return Steering(engine.graph, schedule, None, add, replace, replay, engine.adapters.key(lora))

    def _size(self, ctx_size: int | None) -> int:
        return self.ctx_size if ctx_size is None else self._engine().context_size(ctx_size)

    def _tokens(self, text: Text) -> list[int]:
        tokens = self._generator().ids(text, self.ctx_size)
        check_fit(len(tokens), self.ctx_size)
        return tokens

    async def _aside(self, **arguments: Any) -> Any:
        """Submit one prompt from another thread, since templates and grammars may take long, and await its reply."""
        import asyncio

        def submit() -> None:
            if streams.set_running_or_notify_cancel():
                try:
                    streams.set_result(self.submit(**arguments))
                except BaseException as error:
                    streams.set_exception(error)

        def close(done: Future[list[Stream]]) -> None:
            if not done.cancelled() and not done.exception():
                done.result()[0].close()

        streams: Future[list[Stream]] = Future()
        # The loop's own executor would refuse work once the main thread has returned.
        threading.Thread(target=submit, name="pymoe-prepare").start()
        try:
            return await (await asyncio.wrap_future(streams))[0]
        finally:
            streams.add_done_callback(close)  # a task may be cancelled before its reply has begun


def _listed(given: Any, name: str) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"{name} is {given!r:.60}; expected a list of them")
    return list(given)


def _one(options: dict[str, Any]) -> dict[str, Any]:
    """The options of a call that returns one reply, and no stream."""
    return without(options, "n", "score_from")
