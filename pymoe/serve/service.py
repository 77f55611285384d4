"""From a request's body to jobs for the scheduler. Whatever can be refused is refused here, before any reply starts."""

import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import Any

from pymoe.batching.job import Job
from pymoe.engine.generation import Generation
from pymoe.engine.sampler import Sampling
from pymoe.errors import InputError, ScheduleError
from pymoe.model import Model
from pymoe.schedules.schedule import Schedule
from pymoe.schedules.syntax import format_counts, parse_counts
from pymoe.serve.answers import Answer
from pymoe.serve.bodies import MAX_CHOICES, ChatBody, CompletionBody, DetokenizeBody, GenerationBody, TokenizeBody
from pymoe.serve.choices import ChatChoice, Choice, TextChoice
from pymoe.text.grammars import Grammar, Grammars
from pymoe.text.template import Prompt

_COUNTS = re.compile(r"[0-9,:\s-]*")


class Service:
    """Any thread may use it."""

    def __init__(self, model: Model, name: str) -> None:
        self.name, self._model, self._engine = name, model, model._engine()
        self._tokenizer, self._template = self._engine.tokenizer, self._engine.template
        self._grammars = Grammars(self._template)
        self._created = int(time.time())
        self._tokenizer.releases_gil = True  # or a long prompt would halt every stream
        self._tokenizer.encode("a")  # builds it, so that a damaged vocabulary stops the server from starting

    def description(self) -> dict[str, Any]:
        schedule, mixtures = self._model.schedule, self._engine.graph.mixtures
        return {
            "id": self.name,
            "object": "model",
            "created": self._created,
            "owned_by": "pymoe",
            "max_model_len": self._model.ctx_size,
            "expert_count": max((mixture.limit for mixture in mixtures.values()), default=0),
            "expert_layers": format_counts(schedule, mixtures),
            "expert_rescale": schedule.rescale,
        }

    def tokenizer_info(self) -> dict[str, Any]:
        ids = {"bos_token": self._tokenizer.bos_id, "eos_token": self._tokenizer.eos_id}
        texts = {name: None if id is None else self._tokenizer.decode([id], special=True) for name, id in ids.items()}
        return texts | {"chat_template": self._template.source()}

    def tokenize(self, body: TokenizeBody) -> dict[str, Any]:
        return {"tokens": self._tokenizer.encode(body.content, body.add_special, body.parse_special)}

    def detokenize(self, body: DetokenizeBody) -> dict[str, Any]:
        # llama.cpp's clients read the first, and vLLM's the second.
        return dict.fromkeys(("content", "prompt"), self._tokenizer.decode(body.tokens, special=True))

    def complete(self, body: CompletionBody) -> Answer:
        prompts = _prompts(body.prompt)
        if len(prompts) * body.n > MAX_CHOICES:
            raise InputError(f"the request asks for {len(prompts) * body.n} choices; expected at most {MAX_CHOICES}")
        schedule, schema = self._schedule(body), _schema(body)
        choices: list[Choice] = []
        for prompt in prompts:
            if isinstance(prompt, str):
                self._tokenizer.refuse_overlong(prompt, self._model.ctx_size)
            ids = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            self._engine.runner.check_ids(ids)
            for generation in self._generations(body, ids, stop=body.stop):
                job = Job(
                    generation,
                    schedule,
                    grammar=None if schema is None else self._grammars.json(schema),
                    alternatives=body.logprobs,
                    scores_prompt=body.echo and body.logprobs is not None,
                )
                choices.append(
                    TextChoice(job, self._tokenizer, body.logprobs is not None, prompt if body.echo else None)
                )
        return Answer(self.name, body, choices)

    def chat(self, body: ChatBody) -> Answer:
        for name in body.chat_template_kwargs.keys() & {"self", "messages", "tools", "ctx_size"}:
            raise InputError(f"chat_template_kwargs may not set {name}")
        schedule, tools = self._schedule(body), None if body.tool_choice == "none" else body.tools
        variables = {"reasoning_effort": body.reasoning_effort} | body.chat_template_kwargs
        prompt = self._template.render(body.messages, tools, ctx_size=self._model.ctx_size, **variables)
        grammar = self._chat_grammar(body, prompt)
        choices: list[Choice] = []
        for generation in self._generations(body, prompt.ids, special=True):
            job = Job(
                generation,
                schedule,
                checkpoint=prompt.last_message_start,
                grammar=grammar(),
                alternatives=body.top_logprobs if body.logprobs else None,
            )
            parser = self._template.reply_parser(prompt, tools, body.parallel_tool_calls)
            choices.append(ChatChoice(job, self._tokenizer, body.logprobs, parser, body.stop))
        return Answer(self.name, body, choices)

    def _schedule(self, body: GenerationBody) -> Schedule:
        counts, rules = body.expert_layers, self._engine.rules
        if isinstance(counts, str):  # read here, since elsewhere a text may name a file
            if not _COUNTS.fullmatch(counts):
                raise ScheduleError(
                    f"expert_layers is {counts!r:.60}; expected a count, one for each block, or ranges (0-7:8,9:4)"
                )
            counts = parse_counts(counts, rules.counts, rules.mixtures)
        return self._model.make_schedule(counts, rescale=body.expert_rescale, floor=body.expert_floor)

    def _generations(self, body: GenerationBody, ids: list[int], **options: Any) -> Iterator[Generation]:
        """One for each of the `n` choices. They take consecutive seeds."""
        given = {setting.name: (body.model_extra or {}).get(setting.name) for setting in fields(Sampling)}
        sampling = Sampling.from_file(self._engine.metadata, **given)
        if (token := max(sampling.logit_bias, default=0)) >= len(self._tokenizer):
            raise InputError(f"logit_bias names token {token}; expected ids from 0 to {len(self._tokenizer) - 1}")
        banned = dict.fromkeys(self._tokenizer.stop_ids if body.ignore_eos else (), -math.inf)
        max_tokens = None if body.max_tokens == -1 else body.max_tokens
        for index in range(body.n):
            seed = None if sampling.seed is None or sampling.seed == -1 else sampling.seed % 2**64 + index
            settings = replace(sampling, seed=seed, logit_bias={**sampling.logit_bias, **banned})
            yield Generation(self._tokenizer, ids, settings, self._model.ctx_size, max_tokens, **options)

    def _chat_grammar(self, body: ChatBody, prompt: Prompt) -> Callable[[], Grammar | None]:
        choice, parallel, schema = body.tool_choice, body.parallel_tool_calls, _schema(body)
        if choice in ("auto", "none"):
            tools = body.tools if choice == "auto" else None
            return lambda: None if schema is None else self._grammars.json(schema, prompt, tools, parallel)
        if choice == "required":
            return lambda: self._grammars.tool_call(prompt, body.tools, parallel=parallel)
        function = choice.get("function") if isinstance(choice, dict) else None
        if not isinstance(function, dict) or function.get("name") is None:
            raise InputError(
                f'tool_choice is {choice!r:.60}; expected "auto", "none", "required" or '
                '{"type": "function", "function": {"name": ...}}'
            )
        return lambda: self._grammars.tool_call(prompt, body.tools, function["name"])


def _prompts(given: Any) -> list[str | list[int]]:
    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and all(type(id) is int for id in value))

    if is_prompt(given):
        return [given]
    if isinstance(given, list) and all(map(is_prompt, given)):
        return given
    raise InputError(f"prompt is {given!r:.60}; expected a text, a list of token ids, or a list of either")


def _schema(body: GenerationBody) -> dict[str, Any] | None:
    format = body.response_format
    schema = (format.json_schema or format).definition
    if schema is None and format.type == "json_schema":
        raise InputError("response_format.json_schema.schema is missing")
    return None if format.type == "text" else {"type": "object"} if schema is None else schema
