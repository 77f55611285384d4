"""Timing sampled replies to real prompts. Drafts need them, since nothing can guess random tokens."""

import math
from typing import NamedTuple

from pymoe.benchmark.plan import Case
from pymoe.model import Model

_CODE = '''def wrap(items, limit):
    """Split the items into lines of at most `limit` characters."""
    lines, line = [], ""
    for item in items:
        if line and len(line) + 1 + len(item) > limit:
            lines.append(line)
            line = ""
        line = f"{line} {item}" if line else item
    return lines + [line] if line else lines


def longest(items, limit):
    """The longest of the items that fits in `limit` characters."""
    fitting = [item for item in items if len(item) <= limit]
    if not fitting:
        raise ValueError(f"none of the {len(items)} items fits")
    return max(fitting, key=len)
'''
#: The two ends of what drafts can do: a reply that mostly repeats its prompt, and one that does not.
TASKS = {
    "edit": f"Rename `limit` to `width` in this code. Reply with the whole code.\n\n```python\n{_CODE}```",
    "chat": "Explain in detail how a lighthouse works, and how its design has changed over the centuries.",
}


class Sample(NamedTuple):
    #: For the case's number of tokens, at the speed that was measured. Replies may end sooner.
    seconds: float
    drafted_tokens: int = 0
    accepted_tokens: int = 0


def time_replies(model: Model, text: str, case: Case, seed: int) -> Sample:
    """The decode of `n_parallel` replies with the model's own sampling. A seed gives the same ones under any draft."""
    options = {"max_tokens": case.n_gen, "n": case.n_parallel, "draft": case.draft, "seed": seed * case.n_parallel}
    is_chat = "tokenizer.chat_template" in model.engine.metadata
    prompt = model.apply_template([{"role": "user", "content": text}]) if is_chat else text
    replies = model.generate_many([prompt], **options)  # type: ignore[arg-type]
    decoded = sum(max(reply.usage.completion_tokens - 1, 0) for reply in replies)  # the first comes of the prefill
    return Sample(
        max(reply.timings.decode_seconds for reply in replies) * case.tokens / decoded if decoded else math.inf,
        sum(reply.timings.drafted_tokens for reply in replies),
        sum(reply.timings.accepted_tokens for reply in replies),
    )
