"""The model as the routes use it: with the server's defaults, and a limit on the replies that may wait."""

import re
import threading
import time
import warnings
from collections.abc import Mapping
from typing import Any

from pymoe import Model, Schedule, Stream
from pymoe.adapters.choice import Lora
from pymoe.errors import InputError, PymoeError, ScheduleError
from pymoe.schedules.syntax import format_counts
from pymoe.serve.bodies import MAX_CHOICES, DetokenizeBody, GenerationBody, RoutingBody, TokenizeBody
from pymoe.serve.failures import BusyError
from pymoe.serve.protocols.notes import with_usable_images

_COUNTS = re.compile(r"[0-9,: \t\r\n-]*")
_SHAPES = {"response_format", "grammar", "regex"}
_CHAT_DEFAULTS = ("enable_thinking", "reasoning_effort", "reasoning_budget", "chat_template_kwargs")


class Service:
    """Any thread may use it.

    `defaults` are options of `Model.submit`, for requests that do not give them. `rescale` is the default of
    `expert_rescale` for a request that sets its own counts or floor.
    """

    def __init__(
        self,
        model: Model,
        name: str,
        queue_length: int = 256,
        defaults: Mapping[str, Any] | None = None,
        *,
        rescale: bool | None = None,
    ) -> None:
        self.model, self.name, self.queue_length, self.defaults = model, name, queue_length, dict(defaults or {})
        self.rescale = rescale
        self._created = int(time.time())
        self._preparing, self._counting = 0, threading.Lock()
        model.tokenizer.releases_gil = True  # or a long prompt would halt every stream
        # A damaged vocabulary, or a bad default, stops the server from starting.
        if not model.engine.graph.whole_sequence:
            model.submit(["a"], **self._options({"cache_prompt": False}, is_chat=False))[0].close()
        try:
            self.sight = model.generator.sight
        except PymoeError as error:  # one that was named has been opened already
            warnings.warn(f"the server takes no images: {error}", stacklevel=1)
            self.sight = None

    def submit(self, body: GenerationBody, prompts: list[Any] | None = None, **options: Any) -> list[Stream]:
        """Replies to the prompts, or else to the `messages` among the options."""
        count, slots = len(prompts or [None]) * (options.get("n") or 1), self.model.activity.slots
        if count > (most := min(MAX_CHOICES, slots + self.queue_length)):
            raise InputError(f"the request asks for {count} choices; expected at most {most}")
        options = self._options(options, is_chat=prompts is None)
        options |= {"conversations": [options.pop("messages")]} if prompts is None else {"prompts": prompts}
        with self._counting:
            activity = self.model.activity
            if activity.running + activity.waiting + self._preparing + count > slots + self.queue_length:
                raise BusyError(f"the queue is full: it holds {self.queue_length} replies; try again later")
            self._preparing += count
        try:
            return self.model.submit(
                expert_layers=schedule_of(self.model, body, self.rescale), lora=self.adapter_of(body), **options
            )
        finally:
            with self._counting:
                self._preparing -= count

    def adapter_of(self, body: RoutingBody) -> Lora:
        """By name, or as llama-server lists them: by number, with a scale of 1 for the one to use."""
        names, given = self.model.adapters, body.lora
        if not isinstance(given, list):
            return body.model if given is None and body.model in names else given
        match [each for each in given if not (isinstance(each, dict) and each.get("scale") == 0)]:
            case []:
                return False if given else None
            case [{"id": int(number), "scale": 1}] if 0 <= number < len(names):
                return names[number]
        raise InputError(
            f"lora is {given!r:.60}; expected one of the {len(names)} adapters, by name or with a scale of 1"
        )

    def prompt_of(self, **options: Any) -> list[int]:
        """The ids that a conversation would become."""
        return self.model.apply_template(**self._options(options, is_chat=True))

    def descriptions(self, others: Mapping[str, Model]) -> dict[str, dict[str, Any]]:
        """By name: the model, its adapters, and the other models of the server."""
        models = dict.fromkeys((self.name, *self.model.adapters), self.model)
        return {name: self._description(name, models.get(name) or others[name]) for name in (*models, *others)}

    def _description(self, name: str, model: Model) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "pymoe",
            "max_model_len": model.ctx_size,
            "expert_count": max(model.expert_limits.values(), default=0),
            "expert_layers": format_counts(model.schedule, model.expert_limits),
            "expert_rescale": model.schedule.rescale,
            "vision": model is self.model and bool(self.sight),
        }

    def tokenizer_info(self) -> dict[str, Any]:
        tokenizer = self.model.tokenizer
        ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        texts = {name: None if id is None else tokenizer.decode([id], special=True) for name, id in ids.items()}
        return texts | {"chat_template": self.model.chat_template}

    def properties(self) -> dict[str, Any]:
        """What clients read of llama-server's `/props`."""
        given = {name: value for name, value in self.defaults.items() if value is not None}
        return self.tokenizer_info() | {
            "default_generation_settings": {"n_ctx": self.model.ctx_size, "params": given},
            "total_slots": self.model.activity.slots,
            "model_alias": self.name,
            "model_path": self.model.path.name,
            "modalities": {"vision": bool(self.sight), "audio": False},
        }

    def tokenize(self, body: TokenizeBody) -> dict[str, Any]:
        return {"tokens": self.model.tokenizer.encode(body.content, body.add_special, body.parse_special)}

    def detokenize(self, body: DetokenizeBody) -> dict[str, Any]:
        # llama.cpp's clients read the first, and vLLM's the second.
        return dict.fromkeys(("content", "prompt"), self.model.tokenizer.decode(body.tokens, special=True))

    def _options(self, given: dict[str, Any], is_chat: bool) -> dict[str, Any]:
        given = {name: value for name, value in given.items() if value is not None}
        options = {name: value for name, value in self.defaults.items() if is_chat or name not in _CHAT_DEFAULTS}
        variables = dict(options.pop("chat_template_kwargs", None) or {})
        if given.get("reasoning_effort") is not None or "enable_thinking" in given:  # the request's word holds
            for switch in ("enable_thinking", "reasoning_effort"):
                options.pop(switch, None)
                variables.pop(switch, None)
        merged = {"chat_template_kwargs": variables | given.get("chat_template_kwargs", {})} if is_chat else {}
        unlimited = {name: None for name in ("max_tokens", "reasoning_budget") if given.get(name) == -1}
        seen = {"messages": with_usable_images(given["messages"], self.sight)} if "messages" in given else {}
        if given.keys() & _SHAPES:  # the request's stands in for the server's
            options = {name: value for name, value in options.items() if name not in _SHAPES}
        return options | given | merged | unlimited | seen


def schedule_of(model: Model, body: RoutingBody, usual_rescale: bool | None = None) -> Schedule:
    """`usual_rescale` holds for a request that sets its own counts or floor, and does not say."""
    counts = {name: getattr(body, name, None) for name in ("expert_layers", "prompt_expert_layers")}
    for name, given in counts.items():
        if isinstance(given, str) and not _COUNTS.fullmatch(given):  # any other text may name a file
            raise ScheduleError(f"{name} is {given!r:.60}; expected a count, one for each block, or ranges (0-7:8,9:4)")
    rules = {name: _by_number(getattr(body, f"expert_{name}")) for name in ("floor", "ban", "force", "gain", "bias")}
    is_usual = body.expert_layers is None and body.expert_floor is None
    rescale = usual_rescale if body.expert_rescale is None and not is_usual else body.expert_rescale
    return model.make_schedule(**counts, rescale=rescale, expert_gain=_by_number(body.expert_gains), **rules)


def _by_number(rule: Any) -> Any:
    """JSON can give layers and experts only as strings."""
    if not isinstance(rule, dict):
        return rule
    return {int(key) if key.isdecimal() and len(key) < 9 else key: _by_number(entry) for key, entry in rule.items()}
