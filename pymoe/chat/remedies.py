"""Ways to say the same in a conversation that a template can express. Each returns changed copies of messages."""

import base64
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pymoe.chat.format import Format
from pymoe.chat.messages import Message

_INSTRUCTING = ("system", "developer")


@dataclass
class Conversation:
    messages: list[Message]
    #: For the template. `tools` is among them if there are any.
    variables: dict[str, Any]
    format: Format


def defaults_as_text(c: Conversation) -> None:
    """Some templates add a parameter's default to a string."""

    def changed(schema: Any) -> Any:
        if not isinstance(schema, Mapping):
            return list(map(changed, schema)) if isinstance(schema, list) else schema
        is_listed = "enum" in schema or "oneOf" in schema
        spelt = is_listed and not isinstance(schema.get("default", ""), str)
        return {key: json.dumps(v) if spelt and key == "default" else changed(v) for key, v in schema.items()}

    c.variables |= {"tools": changed(c.variables["tools"])} if "tools" in c.variables else {}


def tools_in_system(c: Conversation) -> None:
    if tools := c.variables.pop("tools", None):
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = c.format.written([{"name": "the_name", "arguments": {"a_parameter": "its value"}}])
        text = f"You can call these tools:\n{listed}\n\nWrite a call like this:\n{example}"
        if c.messages[0]["role"] in _INSTRUCTING:
            c.messages = [c.messages[0] | {"content": f"{c.messages[0]['content']}\n\n{text}"}, *c.messages[1:]]
        else:
            c.messages = [{"role": "system", "content": text}, *c.messages]


def one_call_a_turn(c: Conversation) -> None:
    """Each call is followed by its own result, found by its id or else by its place."""
    messages, waiting = [], c.messages[::-1]
    while waiting:
        message = waiting.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            messages.append(message)
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        ids = [call.get("id") for call in calls]
        for index, call in enumerate(calls):
            messages.append((message if not index else {"role": "assistant", "content": ""}) | {"tool_calls": [call]})
            places = [at for at, result in enumerate(results) if result.get("tool_call_id") == call.get("id")]
            places += [at for at, result in enumerate(results) if result.get("tool_call_id") not in ids]
            messages += [results.pop(places[0])] if places else []
        messages += results
    c.messages = messages


def past_text_apart(c: Conversation) -> None:
    """Only in turns that are over: in this one, a message of its own would teach the model to stop before its call."""
    _text_apart(c, max((at for at, message in enumerate(c.messages) if message["role"] == "user"), default=0))


def text_apart(c: Conversation) -> None:
    _text_apart(c, len(c.messages))


def _text_apart(c: Conversation, end: int) -> None:
    messages = []
    for at, message in enumerate(c.messages):
        if at < end and "tool_calls" in message and message["content"]:
            messages += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        else:
            messages.append(message)
    c.messages = messages


def short_ids(c: Conversation) -> None:
    """Nine letters or digits. A call that has no id gets one from its place, and so does its result."""

    def short(id: object) -> str:
        is_short = isinstance(id, str) and len(id) == 9 and id.isalnum()
        return str(id) if is_short else base64.b32encode(hashlib.sha256(ascii(id).encode()).digest())[:9].decode()

    messages, unanswered = [], []
    for at, message in enumerate(c.messages):
        if "tool_calls" in message:
            calls = [call | {"id": short(call.get("id", (at, n)))} for n, call in enumerate(message["tool_calls"])]
            message, unanswered = message | {"tool_calls": calls}, [call["id"] for call in reversed(calls)]
        elif message["role"] == "tool":
            message = message | {
                "tool_call_id": short(message.get("tool_call_id", unanswered.pop() if unanswered else at))
            }
        messages.append(message)
    c.messages = messages


def named_results(c: Conversation) -> None:
    names: dict[str, str] = {}
    messages = []
    for message in c.messages:
        names |= {str(call.get("id")): call["function"]["name"] for call in message.get("tool_calls", ())}
        name = names.get(str(message.get("tool_call_id"))) if message["role"] == "tool" else None
        messages.append({"name": name} | message if name else message)
    c.messages = messages


def string_arguments(c: Conversation) -> None:
    def encoded(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    c.messages = [
        m | {"tool_calls": list(map(encoded, m["tool_calls"]))} if "tool_calls" in m else m for m in c.messages
    ]


def calls_beside_text_as_text(c: Conversation) -> None:
    c.messages = [_spelt_out(message, c.format) if message["content"] else message for message in c.messages]


def calls_as_text(c: Conversation) -> None:
    c.messages = [_spelt_out(message, c.format) for message in c.messages]


def _spelt_out(message: Message, format: Format) -> Message:
    message = dict(message)
    if calls := message.pop("tool_calls", None):
        message["content"] += format.written([call["function"] for call in calls])
    return message


def reminders_in_results(c: Conversation) -> None:
    """A system message within a run of calls joins the result before it, where it cannot end the assistant's turn."""
    c.messages = _appended(c.messages, ("tool",))


def results_from_user(c: Conversation) -> None:
    c.messages = [
        {"role": "user", "content": f"<tool_response>\n{m['content']}\n</tool_response>"} if m["role"] == "tool" else m
        for m in c.messages
    ]


def one_system_message(c: Conversation) -> None:
    """Those at the start are joined. Later ones stay in their place, where an earlier prompt can still be reused."""
    count = next((at for at, m in enumerate(c.messages) if m["role"] not in _INSTRUCTING), len(c.messages))
    first = [c.messages[0] | {"content": "\n\n".join(m["content"] for m in c.messages[:count])}] if count else []
    c.messages = first + _in_user_messages(c.messages[count:])


def no_system_message(c: Conversation) -> None:
    c.messages = _in_user_messages(c.messages)


def no_system_message_in_a_turn(c: Conversation) -> None:
    """Some templates write it only beside a user message that comes last."""
    if c.messages[-1]["role"] != "user":
        no_system_message(c)


def _in_user_messages(messages: list[Message]) -> list[Message]:
    """The text of each system message joins the user's message or result before it, or else the one after it.

    It never passes a turn of the assistant, so it stays where it is as the conversation grows.
    """
    merged: list[Message] = []
    waiting: list[str] = []
    for message in _appended(messages, ("user", "tool")):
        if message["role"] in _INSTRUCTING:
            waiting.append(message["content"])
            continue
        if waiting and message["role"] in ("user", "tool"):
            message = message | {"content": "\n".join([*waiting, message["content"]])}
        elif waiting:
            merged.append({"role": "user", "content": "\n".join(waiting)})
        merged.append(message)
        waiting = []
    return [*merged, {"role": "user", "content": "\n".join(waiting)}] if waiting else merged


def _appended(messages: list[Message], roles: tuple[str, ...]) -> list[Message]:
    """A system message that follows a message of one of `roles` becomes the end of it."""
    merged: list[Message] = []
    for message in messages:
        if message["role"] in _INSTRUCTING and merged and merged[-1]["role"] in roles:
            merged[-1] = merged[-1] | {"content": f"{merged[-1]['content']}\n\n{message['content']}"}
        else:
            merged.append(message)
    return merged


def alternating(c: Conversation) -> None:
    """Neighbours of one role are joined, and an empty turn stands in for one that is missing."""
    messages: list[Message] = []
    due = "user"  # calls and their results do not count as turns
    for message in c.messages:
        role, last = message["role"], messages[-1] if messages else {"role": "system"}
        if role == last["role"] and role in ("user", "assistant") and "tool_calls" not in last:
            joined = "\n\n".join(filter(None, (last["content"], message["content"])))
            message, due = messages.pop() | message | {"content": joined}, role
        if role in ("user", "assistant"):
            messages += [{"role": due, "content": " "}] if role != due else []
            due = "assistant" if role == "user" or "tool_calls" in message else "user"
        messages.append(message)
    c.messages = messages


def reasoning_by_other_names(c: Conversation) -> None:
    names = ("thinking", "thoughts", "reasoning")
    c.messages = [
        dict.fromkeys(names, m["reasoning_content"]) | m if m.get("reasoning_content") else m for m in c.messages
    ]


def reasoning_as_part(c: Conversation) -> None:
    """Mistral's templates take it as a part of the content. A last message stays text, since it may be continued."""

    def in_parts(message: Message) -> Message:
        thought = {"type": "thinking", "thinking": message["reasoning_content"]}
        return message | {"content": [thought, {"type": "text", "text": message["content"]}]}

    if c.format.thinking:
        c.messages = [in_parts(m) if m.get("reasoning_content") else m for m in c.messages[:-1]] + c.messages[-1:]


Remedy = Callable[[Conversation], None]
#: In the order in which they apply.
REMEDIES: list[Remedy] = [
    defaults_as_text,
    tools_in_system,
    reminders_in_results,
    named_results,
    one_call_a_turn,
    past_text_apart,
    text_apart,
    calls_beside_text_as_text,
    calls_as_text,
    short_ids,
    string_arguments,
    results_from_user,
    one_system_message,
    no_system_message,
    no_system_message_in_a_turn,
    alternating,
    reasoning_by_other_names,
    reasoning_as_part,
]
