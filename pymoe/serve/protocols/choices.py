"""What OpenAI's two older protocols share: numbered choices in an envelope, with usage and timings."""

import base64
import io
import time
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from pydantic import AliasChoices, Field

from pymoe import Event
from pymoe.engine.picks import widened
from pymoe.serve.answer import Answer, Json, new_id
from pymoe.serve.bodies import MAX_CHOICES, GenerationBody
from pymoe.serve.service import Service


class ChoicesBody(GenerationBody):
    n: int = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    return_routed_experts: bool = False

    def options(self) -> Json:
        return super().options() | self.named("n", "return_routed_experts")


class Choices(Answer):
    names_events = False
    #: What its ids begin with, and the `object` of a whole response and of a chunk.
    names: ClassVar[tuple[str, str, str]]

    def __init__(self, service: Service, body: ChoicesBody) -> None:
        super().__init__(service, body)
        prefix, whole, chunk = self.names
        kind = chunk if body.stream else whole
        self._envelope = {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": service.name}
        self._begun: set[int] = set()
        self._ended = 0

    def pieces(self, index: int, event: Event, is_first: bool) -> Iterator[Json]:
        """A choice's, for one event. Only the last of all has the finish reason."""
        raise NotImplementedError

    def choice(self, index: int) -> Json:
        raise NotImplementedError

    def chunks(self, index: int, event: Event) -> Iterator[Json]:
        self._ended += bool(event.finish_reason)
        is_over = self._ended == len(self.streams)
        for piece in self.pieces(index, event, index not in self._begun):
            summary = self._summary() if is_over and piece["finish_reason"] else {}
            routing = self._routing(index) if piece["finish_reason"] else {}
            yield self._envelope | {"choices": [{"index": index} | piece | routing]} | summary
        self._begun.add(index)
        if is_over and self.body.stream_options.include_usage:
            yield self._envelope | {"choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        choices = ({"index": index} | self.choice(index) | self._routing(index) for index in range(len(self.streams)))
        return self._envelope | {"choices": choices, "usage": self._usage()} | self._summary()

    def _routing(self, index: int) -> Json:
        """vLLM's `routed_experts`: a NumPy file in base64, of [tokens, all layers, k]. The last token sampled has none.

        Layers without experts hold zeros. The type is signed only where -1 must pad tokens that ran fewer than k.
        """
        if not self.body.return_routed_experts:
            return {}
        result, layers = self.streams[index].result(), len(self.service.model.schedule)
        tokens = result.usage.prompt_tokens + max(result.usage.completion_tokens - 1, 0)
        count = max((experts.shape[1] for experts in result.experts.values()), default=0)
        table = np.zeros((tokens if result.experts else 0, layers, count), np.int32)
        for layer, experts in result.experts.items():
            table[:, layer] = widened(experts[:tokens], count, -1)
        experts = self.service.model.engine.identity["expert_count"]
        np.save(file := io.BytesIO(), table.astype(np.min_scalar_type(-experts if (table < 0).any() else experts - 1)))
        return {"routed_experts": base64.b64encode(file.getvalue()).decode()}

    def _usage(self) -> Json:
        usages = [stream.result().usage for stream in self.streams]
        prompt = sum(usage.prompt_tokens for usage in usages[:: self.body.n])
        completion = sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages[:: self.body.n])},
        }

    def _summary(self) -> Json:
        """The timings are the first choice's, under llama.cpp's names."""
        result = self.streams[0].result()
        timings = {
            "cache_n": result.usage.cached_tokens,
            "prompt_n": result.usage.prompt_tokens - result.usage.cached_tokens,
            "prompt_per_second": round(result.timings.prompt_per_second, 2),
            "predicted_n": result.usage.completion_tokens,
            "predicted_per_second": round(result.timings.decode_per_second, 2),
            "draft_n": result.timings.drafted_tokens,
            "draft_n_accepted": result.timings.accepted_tokens,
        }
        schedule = self.streams[0].schedule
        return {"expert_layers": list(schedule), "expert_rescale": schedule.rescale, "timings": timings}
