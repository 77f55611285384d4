"""pymoe as a model of EleutherAI's lm-evaluation-harness, under the name `pymoe`. It needs the extra `eval`.

lm-eval finds the class through its entry point. Releases up to 0.4.13 read no entry points, so for those
`python -m pymoe.lm_eval` registers it and then runs lm-eval's own command.
"""

import copy
import math
import os
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from typing import Any

import lm_eval.models  # noqa: F401  # lm-eval lists its own models only while its registry is empty
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import model_registry
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from pymoe._version import __version__
from pymoe.errors import InputError
from pymoe.generation.request import Request
from pymoe.generation.stream import Stream, results
from pymoe.loading import load
from pymoe.model import Model
from pymoe.progress import progress_bar
from pymoe.schedules.rules import ExpertLayers

#: Requests that are submitted together, for each reply that a step holds. More only take memory while they wait.
_WAITING = 16
#: A task's settings are all there are: neither the file's recommendations nor llama.cpp's defaults apply.
_NEUTRAL = {"top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}


class PymoeLM(LM):
    """One schedule holds for scoring and for generation. `model` is an open `Model`, or a name for `load`.

    `settings` are keywords of `load`. lm-eval passes `batch_size`, `max_batch_size` and `device` whether or not
    the user gave them, so they are not read: `parallel` sets the batch. With `think_end_token`, only what follows
    that text counts as the answer.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Model,
        expert_layers: ExpertLayers | None = None,
        expert_rescale: bool | None = None,
        expert_floor: float | None = None,
        *,
        prompt_expert_layers: ExpertLayers | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if isinstance(model, Model) and settings:
            raise InputError(f"{', '.join(settings)} cannot be set for a model that is already open")
        self.model = copy.copy(model) if isinstance(model, Model) else load(model, progress=True, **settings)
        self.model.schedule = self.model.make_schedule(
            expert_layers, rescale=expert_rescale, floor=expert_floor, prompt_expert_layers=prompt_expert_layers
        )
        self._variables, self._think_end = {"enable_thinking": enable_thinking}, think_end_token

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, as `Model.score` gives it, and whether it is the greedy one."""
        found: list[Any] = [None] * len(requests)
        for index, score in self._scores([self._pair(*request.args) for request in requests]):
            found[index] = score
            self.cache_hook.add_partial("loglikelihood", requests[index].args, score)
        return found

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Each text's log-probability. One that is longer than the context is scored in windows."""
        owners, windows = [], []
        for index, request in enumerate(requests):
            ids = self.model.tokenize(request.args[0], add_special=False)
            for window in get_rolling_token_windows(ids, self._start(), self.model.ctx_size - 1, context_len=1):
                owners.append(index)
                windows.append(make_disjoint_window(window))
        totals = [0.0] * len(requests)
        for index, (logprob, _) in self._scores(windows):
            totals[owners[index]] += logprob
        return totals

    def generate_until(self, requests: list[Instance]) -> list[str]:
        settings = [_generation_options(request.args[1]) for request in requests]
        size = self.model.ctx_size
        prompts = [
            self._fitted(self._ids(request.args[0]), max(size - options["max_tokens"], size // 2))
            for request, options in zip(requests, settings, strict=True)
        ]

        def submit(index: int) -> list[Stream]:
            stops = {"stop": None} if self._think_end else {}  # they hold for the answer, not for the reasoning
            return self.model.submit([prompts[index]], **settings[index] | stops)

        found = [""] * len(requests)
        for index, stream in self._finished(prompts, submit, "generating"):
            found[index] = postprocess_generated_text(stream.result().text, settings[index]["stop"], self._think_end)
            self.cache_hook.add_partial("generate_until", requests[index].args, found[index])
        return found

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        continues = not add_generation_prompt and chat_history[-1]["role"] == "assistant"
        variables = self._variables | {"add_generation_prompt": add_generation_prompt}
        return self.model.generator.template.render(chat_history, None, variables, continues=continues).text

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.model.chat_template if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """lm-eval's key for the prompts that it caches, which the template has made."""
        return (
            f"{self.model.path.stem}-{sha256(f'{self.model.chat_template}{self._variables}'.encode()).hexdigest():.8}"
        )

    def get_model_info(self) -> dict[str, Any]:
        """For the `config` of lm-eval's results."""
        return {"pymoe_version": __version__, "schedule": self.model.schedule.document()}

    def _start(self) -> int:
        """The token that stands for an empty context."""
        tokenizer = self.model.tokenizer
        if (token := tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id) is None:
            raise InputError("the model has neither a BOS nor an EOS token, so nothing predicts a text's first")
        return token

    def _ids(self, context: str) -> list[int]:
        return self.model.tokenize(context) or [self._start()]

    def _pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """As in lm-eval's own models, white space at the context's end belongs to the continuation."""
        stem = context.rstrip()
        scored = self.model.tokenizer.encode(context[len(stem) :] + continuation, False, continues=bool(stem))
        return self._fitted(self._ids(stem), max(self.model.ctx_size - len(scored), 1)), scored

    def _fitted(self, ids: list[int], most: int) -> list[int]:
        """As in lm-eval's own models, a context that is too long loses its beginning."""
        if len(ids) > most:
            warnings.warn(f"some prompts were cut to fit a context of {self.model.ctx_size} tokens", stacklevel=1)
        return ids[-most:]

    def _scores(self, pairs: Sequence[tuple[list[int], list[int]]]) -> Iterator[tuple[int, tuple[float, bool]]]:
        prompts = [context + scored for context, scored in pairs]

        def submit(index: int) -> list[Stream]:
            start, model = len(pairs[index][0]), self.model  # as in `Model.score`, the rest is routed as a reply
            request = Request(max_tokens=0, score_from=start, logprobs=1)
            return model.generator.complete([prompts[index]], request, model.schedule, model.ctx_size, start)

        for index, stream in self._finished(prompts, submit, "scoring"):
            tokens = stream.prompt_logprobs
            is_greedy = all(token.id == token.top_logprobs[0].id for token in tokens)
            yield index, (math.fsum(token.logprob for token in tokens), is_greedy)

    def _finished(
        self, prompts: Sequence[list[int]], submit: Callable[[int], list[Stream]], label: str
    ) -> Iterator[tuple[int, Stream]]:
        """Run the prompts in batches. They go in sorted order, so that those which share a prefix meet."""
        order, size = sorted(range(len(prompts)), key=prompts.__getitem__), _WAITING * self.model.activity.slots
        with progress_bar(label, len(prompts), "request") as advance:
            for start in range(0, len(order), size):
                batch = order[start : start + size]
                results(streams := [submit(index)[0] for index in batch])
                yield from zip(batch, streams, strict=True)
                advance(len(batch))


def _generation_options(gen_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `Model.submit` for a task's settings. It refuses those that it does not know."""
    options = dict(normalize_gen_kwargs(gen_kwargs))
    for name in options.keys() & {"expert_layers", "expert_rescale", "expert_floor", "prompt_expert_layers"}:
        raise InputError(f"{name} is among the gen_kwargs, where scoring would miss it; give it in --model_args")
    if options.pop("do_sample"):
        options.setdefault("temperature", 1)
        options.setdefault("seed", random.getrandbits(63))  # lm-eval's --seed has seeded `random`
    else:
        options["temperature"] = 0
    options |= {"max_tokens": options.pop("max_gen_toks"), "stop": list(filter(None, options.pop("until")))}
    if "repetition_penalty" in options:  # transformers' name, for a penalty on the whole context
        options |= {"repeat_penalty": options.pop("repetition_penalty"), "repeat_last_n": -1}
    return _NEUTRAL | options


if "pymoe" not in model_registry:
    model_registry.register("pymoe")(PymoeLM)

if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
