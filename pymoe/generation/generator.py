"""From a request to jobs. Whatever can be refused is refused here, before any reply starts."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from pymoe.chat.constraints import Budgeted, Constraint
from pymoe.chat.grammars import Grammars
from pymoe.chat.messages import images_in
from pymoe.chat.template import ChatTemplate, Prompt
from pymoe.engine.cache import Context
from pymoe.engine.engine import Engine
from pymoe.engine.steering import Steering
from pymoe.engine.step import Taps
from pymoe.engine.stretches import Stretches
from pymoe.errors import ContextError, InputError
from pymoe.generation.drafts.sources import DraftSources
from pymoe.generation.job import Job
from pymoe.generation.prefix_files import PrefixFiles
from pymoe.generation.prefixes import PrefixCache, default_cache_bytes
from pymoe.generation.request import Messages, Request
from pymoe.generation.reuse import PrefixReuse
from pymoe.generation.sampler import Sampling
from pymoe.generation.scheduler import Scheduler
from pymoe.generation.steps import Steps
from pymoe.generation.stream import Stream, results
from pymoe.generation.turns import Turns
from pymoe.generation.writers import ChatWriter, Writer
from pymoe.results import Completion, Reuse
from pymoe.schedules.schedule import Schedule

if TYPE_CHECKING:
    from pymoe.vision.sight import Sight

Text = str | Iterable[int]
#: From a prompt's ids to the stretches of it and its reply.
_Steer = Callable[[list[int]], Stretches]
SLOTS = 8


class Generator:
    """One model's loop, with its template and grammars. Any thread may use it."""

    def __init__(
        self,
        engine: Engine,
        slots: int | None = None,
        cache_bytes: int | None = None,
        template: str | None = None,
        drafts: DraftSources | None = None,
        files: PrefixFiles | None = None,
        find_sight: "Callable[[], Sight | None]" = lambda: None,
    ) -> None:
        self._find_sight = find_sight
        self.engine, self._template_source, self.drafts = engine, template, drafts or DraftSources(engine)
        slots = min(SLOTS, engine.runner.batch_tokens // 2) if slots is None else slots
        cache = PrefixCache(default_cache_bytes(engine) if cache_bytes is None else cache_bytes)
        self.reuse = PrefixReuse(engine.runner, cache, files)
        self.scheduler = Scheduler(Steps(engine.runner, self.reuse, slots), self.reuse)
        self._turns = Turns(self.scheduler)
        cache.max_entries = max(cache.max_entries, 8 * slots)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.engine.metadata, self.engine.tokenizer, self._template_source)

    @cached_property
    def sight(self) -> "Sight | None":
        """The vision encoder, if there is one. It is found and opened on first use."""
        if sight := self._find_sight():
            self.template.image_marker = sight.marker
        return sight

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.engine.tokenizer)

    def ids(self, text: Text, ctx_size: int, continues: bool = False) -> list[int]:
        """Text that `continues` other tokens gets no BOS."""
        if not isinstance(text, str):
            return token_list(text)
        self.engine.tokenizer.refuse_overlong(text, ctx_size)
        return self.engine.tokenizer.encode(text, add_special=not continues, continues=continues)

    def render(self, messages: Messages, request: Request, ctx_size: int | None, marked: bool = False) -> Prompt:
        tools, continues = None if request.tool_choice == "none" else request.tools, request.continue_final_message
        images = list(images_in(messages))
        if not (sight := self.sight if images else None) and images:
            raise InputError(f"{images[0][1]} is an image, but the model has no vision encoder; give one with mmproj")
        sources = [sight.read(*image) for image in images] if sight else []
        prompt = self.template.render(
            messages, tools, request.variables, ctx_size=ctx_size, continues=continues, marked=marked
        )
        return sight.shown(prompt, sources) if sight else prompt

    def steering(self, request: Request, schedule: Schedule, adapter: str | None = None) -> Steering:
        """`adapter` is the key of a session's, which stands in for the request's."""
        graph, given = self.engine.graph, request.prompt_expert_layers
        if request.return_routed_experts and not graph.mixtures:
            raise InputError("return_routed_experts is given, but the model has no experts")
        prompt_schedule = schedule.prompt if given is None else self.engine.rules.make(given)
        adapter = self.engine.adapters.key(request.lora) if adapter is None else adapter
        return Steering(graph, schedule, prompt_schedule, request.add, request.replace, request.replay, adapter)

    def complete(
        self, prompts: Sequence[Text], request: Request, schedule: Schedule, ctx_size: int, context: int | None = None
    ) -> list[Stream]:
        """`request.n` streams for each prompt. Its tokens after the first `context` are routed as a reply's."""
        steering = self.steering(request, schedule)
        return self._submit(
            self._completions(prompts, request, lambda ids: steering.stretches(ids[:context]), ctx_size)
        )

    def answer(self, chats: Sequence[Messages], request: Request, schedule: Schedule, ctx_size: int) -> list[Stream]:
        """`request.n` streams for each conversation."""
        self.engine.runner.refuse_encoder()
        (tools, is_required), shape, parallel = request.callable_tools(), request.shape, request.parallel_tool_calls
        jobs: list[Job] = []
        steering = self.steering(request, schedule)
        marked = self.reuse.forgets and self.reuse.is_on and request.cache_prompt
        constraints: dict[object, Constraint] = {}
        for messages in chats:
            prompt = self.render(messages, request, ctx_size, marked)
            if (ending := (prompt.text[-32:], prompt.begun)) not in constraints:  # all that a grammar depends on
                if is_required:
                    is_named = isinstance(request.tool_choice, dict) and "function" in request.tool_choice
                    constraints[ending] = self._grammars.required_call(prompt, tools, parallel and not is_named)
                elif shape:
                    constraints[ending] = self._grammars.answer(shape, prompt, tools, parallel)
                else:
                    constraints[ending] = self._grammars.optional_calls(prompt, tools, parallel)
            constraint = constraints[ending]
            if request.reasoning_budget is not None:
                constraint = Budgeted(constraint, request.reasoning_budget, prompt, self.engine.tokenizer)
            parsers = (self.template.reply_parser(prompt, tools, parallel) for _ in range(request.n))
            writers = (ChatWriter(self.engine.tokenizer, request, parser) for parser in parsers)
            steer = partial(steering.stretches, pictures=prompt.pictures)
            jobs += self._jobs(request, prompt.ids, prompt.marks, steer, ctx_size, constraint, writers)
        return self._submit(jobs)

    def resume(
        self,
        context: Context,
        ids: list[int],
        stretches: Stretches,
        request: Request,
        ctx_size: int,
        taps: Taps | None = None,
    ) -> Completion:
        """Complete `ids` in a context that holds a shorter start of them. It ends with all but the last token."""
        (job,) = self._completions([ids], request, lambda _: stretches, ctx_size)
        job.context, job.reuse, job.taps, job.is_private = context, Reuse(len(context)), taps, True
        job.drafters = [] if taps else job.drafters  # taps would see the guesses
        return results(self._submit([job]))[0]

    def _completions(self, prompts: Sequence[Text], request: Request, steer: _Steer, ctx_size: int) -> list[Job]:
        self.engine.runner.refuse_encoder()
        constraint = self._grammars.answer(shape) if (shape := request.shape) else Constraint()
        jobs: list[Job] = []
        for prompt in prompts:
            writers = (Writer(self.engine.tokenizer, request) for _ in range(request.n))
            jobs += self._jobs(request, self.ids(prompt, ctx_size), (), steer, ctx_size, constraint, writers)
        return jobs

    def _jobs(
        self,
        request: Request,
        ids: list[int],
        marks: tuple[int, ...],
        steer: _Steer,
        ctx_size: int,
        constraint: Constraint,
        writers: Iterable[Writer],
    ) -> Iterator[Job]:
        """One for each writer. They take consecutive seeds."""
        if not ids:
            raise InputError("the prompt has no tokens")
        if len(ids) > ctx_size:
            raise ContextError(f"the prompt has {len(ids)} tokens, but the context holds {ctx_size}", tokens=len(ids))
        self.engine.runner.check_ids(ids)
        most = min(ctx_size - len(ids), ctx_size if request.max_tokens is None else request.max_tokens)
        tokenizer, sampling = self.engine.tokenizer, Sampling.from_file(self.engine.metadata, **request.sampling)
        if (token := max(sampling.logit_bias, default=0)) >= len(tokenizer):
            raise InputError(f"logit_bias names token {token}; expected ids from 0 to {len(tokenizer) - 1}")
        bias = {**sampling.logit_bias, **dict.fromkeys(tokenizer.stop_ids if request.ignore_eos else (), -math.inf)}
        drafters, stretches = partial(self.drafts.drafters, request.draft), steer(ids)
        for index, writer in enumerate(writers):
            seed = None if sampling.seed is None or sampling.seed == -1 else sampling.seed % 2**64 + index
            settings = replace(sampling, seed=seed, logit_bias=bias)
            job = Job(request, ids, marks, most, stretches, settings, constraint, writer, tokenizer, drafters)
            job.drafters = job.drafters if most > 1 else []
            yield job

    def _submit(self, jobs: list[Job]) -> list[Stream]:
        streams = [Stream(job, self._turns) for job in jobs]
        self.scheduler.submit(jobs)
        return streams


def token_list(ids: Iterable[int]) -> list[int]:
    if not isinstance(ids, str | bytes):
        try:
            return [token.__index__() for token in (ids.tolist() if isinstance(ids, np.ndarray) else ids)]
        except (TypeError, AttributeError):
            pass
    raise InputError(f"the token ids are {ids!r:.60}; expected a flat sequence of integers")
