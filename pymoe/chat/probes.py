"""Finding out what a template drops or refuses, by rendering small conversations and looking for their markers."""

import math
import re
from collections.abc import Callable, Collection
from functools import partial
from itertools import combinations, count
from typing import Any

from pymoe.chat import remedies as r
from pymoe.chat.messages import Message

Render = Callable[[list[Message], dict[str, Any], Collection[r.Remedy]], str]
_MARKER = re.compile(r"Zq\d+x")


def needed_remedies(render: Render) -> frozenset[r.Remedy]:
    """For each probe in turn, the fewest of its remedies with which the least is lost."""
    from pymoe.chat.sandbox import Rejection

    chosen: set[r.Remedy] = set()

    def lost(messages: list[Message], tools: list[Any], more: Collection[r.Remedy]) -> float:
        try:
            text = render(messages, {"tools": tools} if tools else {}, chosen.union(more))
        except Rejection:
            return math.inf
        missing = sum(marker not in text for marker in _MARKER.findall(str([messages, tools])))
        # One that serialises text which is JSON already shows the model escaped quotes, or the parts of a content.
        garbled = '\\"' in text or bool(re.search("thinking.: .Zq", text))
        # One that moves a later system message to the top changes the prompt's head, which costs the prefix cache.
        late = [text.find(m["content"]) for m in messages[2:] if m["role"] == "system"]
        return missing + garbled + any(at < text.find(messages[2]["content"]) for at in late)

    for messages, tools, remedies in _probes():
        if lost(messages, tools, ()):
            tries = (some for size in range(4) for some in combinations(remedies, size))
            chosen.update(min(tries, key=partial(lost, messages, tools)))
    if not _takes_reminders(lambda messages, **variables: render(messages, variables, chosen)):
        chosen.add(r.reminders_in_results)
    return frozenset(chosen)


def _takes_reminders(render: Callable[..., str]) -> bool:
    """Whether a system message after a result only adds to the prompt, and the assistant's turn goes on as it would."""
    from pymoe.chat.sandbox import Rejection

    call = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {}}}
    loop: list[Message] = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "Zq0x"},
    ]
    reminded = [*loop, {"role": "system", "content": "Zq1x"}]
    try:
        before, after = (render(messages, add_generation_prompt=False) for messages in (loop, reminded))
        opens_alike = render(loop).removeprefix(before) == render(reminded).removeprefix(after)
    except Rejection:
        return False
    return opens_alike and after.startswith(before) and "Zq1x" in after


def _probes() -> list[tuple[list[Message], list[Any], list[r.Remedy]]]:
    markers = map("Zq{}x".format, count())
    name = next(markers)

    def said(*roles: str) -> list[Message]:
        return [{"role": role, "content": next(markers)} for role in roles]

    def calling(number: int, text: str = "", **more: str) -> list[Message]:
        ids = [f"call_{n:024}" for n in range(number)]
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": {"p": next(markers)}}} for id in ids
        ]
        results = [said("tool")[0] | {"tool_call_id": id} for id in ids]
        return [*said("user"), {"role": "assistant", "content": text, "tool_calls": calls, **more}, *results]

    def offered(**parameter: Any) -> list[Any]:
        parameters = {"type": "object", "properties": {"p": {"description": "", **parameter}}, "required": []}
        return [{"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}]

    tools, later = offered(type="string"), said("assistant", "user")
    for_calls: list[r.Remedy] = [r.short_ids, r.named_results, r.string_arguments, r.calls_as_text, r.results_from_user]
    return [
        (said("system", "user"), [], [r.no_system_message]),
        (said("system", "system", "user", "assistant", "system", "user"), [], [r.one_system_message]),
        (said("user", "user"), [], [r.alternating]),
        (said("user"), tools, [r.tools_in_system]),
        (said("system", "user"), tools, [r.no_system_message]),
        (said("user"), offered(type="integer", enum=[1, 7], default=1), [r.defaults_as_text]),
        (calling(1), tools, for_calls),
        (said("system") + calling(1), tools, [r.no_system_message_in_a_turn]),
        (calling(1) + later, tools, for_calls),
        (calling(2), tools, [r.one_call_a_turn, r.alternating, *for_calls]),
        (calling(1, next(markers)), tools, [r.calls_beside_text_as_text, r.text_apart, *for_calls]),
        (calling(1, next(markers)) + later, tools, [r.past_text_apart, r.calls_beside_text_as_text]),
        (calling(1) + said("user"), tools, [r.alternating]),
        (calling(1, reasoning_content=next(markers)), tools, [r.reasoning_by_other_names, r.reasoning_as_part]),
    ]
