"""The response to a request for generation: its choices in their envelope, with usage and timings."""

import secrets
import time
from collections.abc import Iterator, Sequence

from pymoe.serve.bodies import GenerationBody
from pymoe.serve.choices import Choice, Json


class Answer:
    def __init__(self, model_name: str, body: GenerationBody, choices: Sequence[Choice]) -> None:
        self.choices, self.jobs, self.streams = choices, [choice.job for choice in choices], body.stream
        self._prompts = self.jobs[:: body.n]
        self._sends_usage = body.stream_options.include_usage
        prefix, whole, chunk = choices[0].names
        self._envelope = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": chunk if body.stream else whole,
            "created": int(time.time()),
            "model": model_name,
        }
        self._pieces: list[list[Json]] = [[] for _ in choices]

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    def chunks(self) -> Iterator[Json]:
        """What is new since the last call, as a stream sends it."""
        for index, choice in enumerate(self.choices):
            for piece in choice.read():
                summary = self._summary() if piece["finish_reason"] and self.finished else {}
                yield self._envelope | {"choices": [{"index": index} | piece]} | summary
        if self.finished and self._sends_usage:
            yield self._envelope | {"choices": [], "usage": self._usage()}

    def collect(self) -> None:
        """Keep what is new, for `whole`."""
        for choice, pieces in zip(self.choices, self._pieces, strict=True):
            pieces += choice.read()

    def whole(self) -> Json:
        choices = [{"index": index} | choice.whole(self._pieces[index]) for index, choice in enumerate(self.choices)]
        return self._envelope | {"choices": choices, "usage": self._usage()} | self._summary()

    def _usage(self) -> Json:
        prompt, completion = sum(len(job.prompt) for job in self._prompts), sum(choice.count for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(job.reused for job in self._prompts)},
        }

    def _summary(self) -> Json:
        """The timings are the first choice's, under llama.cpp's names."""
        job, count = self.jobs[0], self.choices[0].count
        reading, writing = job.speeds(count)
        timings = {
            "cache_n": job.reused,
            "prompt_n": len(job.prompt) - job.reused,
            "prompt_per_second": round(reading, 2),
            "predicted_n": count,
            "predicted_per_second": round(writing, 2),
        }
        return {"expert_layers": list(job.schedule), "timings": timings}
