"""From messages as OpenAI's clients send them to messages as chat templates expect them."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pymoe.errors import InputError

Message = dict[str, Any]

# Templates build control tokens out of roles, so a role is only a word.
_ROLE = re.compile(r"[A-Za-z][\w-]{0,63}", re.ASCII)
#: Stands for an image in a checked message. It is random, so that no text can pass for one.
IMAGE = f"\ufdd0{secrets.token_hex(8)}"


def images_in(messages: Any) -> Iterator[tuple[Any, str]]:
    """What each image part of the messages holds, with its place in words."""
    for index, message in enumerate(messages if isinstance(messages, list | tuple) else ()):
        content = message.get("content") if isinstance(message, Mapping) else None
        for number, part in enumerate(content if isinstance(content, list | tuple) else ()):
            if is_image(part):
                yield image_of(part), f"messages[{index}].content[{number}]"


def image_of(part: Mapping[str, Any]) -> Any:
    given = next((part[key] for key in ("image_url", "image", "url") if key in part), None)
    return given.get("url") if isinstance(given, Mapping) else given


def is_image(part: Any) -> bool:
    """As OpenAI's API or transformers writes one."""
    return isinstance(part, Mapping) and part.get("type") in ("image_url", "image")


def checked_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Copies in which content is a string, arguments are dicts, and fields that are null are absent."""
    if not isinstance(messages, (list, tuple)) or not messages:
        found = "empty" if isinstance(messages, (list, tuple)) else f"of type {type(messages).__name__}"
        raise InputError(f"messages is {found}; expected a list of at least one message")
    return [_checked_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _checked_message(given: Any, where: str) -> Message:
    if not isinstance(given, Mapping):
        raise InputError(f"{where} is of type {type(given).__name__}; expected an object with a role and content")
    message = {key: value for key, value in given.items() if value is not None}
    role = message.get("role")
    if not isinstance(role, str) or not _ROLE.fullmatch(role):
        raise InputError(f"{where}.role is {role!r:.40}; expected a word such as system, user, assistant or tool")
    message["content"] = _text(message.get("content", ""), f"{where}.content")
    if isinstance(message.get("reasoning"), str):
        message.setdefault("reasoning_content", message["reasoning"])
    if "reasoning_content" in message:
        message["reasoning_content"] = _text(message["reasoning_content"], f"{where}.reasoning_content")
    if isinstance(refusal := message.pop("refusal", None), str):
        message["content"] += refusal
    if role == "function":  # and its call, as OpenAI's first API had them
        message["role"] = "tool"
    if "function_call" in message:
        message.setdefault("tool_calls", [message.pop("function_call")])
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, (list, tuple)):
            raise InputError(f"{where}.tool_calls is of type {type(calls).__name__}; expected a list")
        message["tool_calls"] = [_checked_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    return message


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, (list, tuple)):
        raise InputError(f"{where} is of type {type(content).__name__}; expected a string or a list of text parts")
    content = [
        {"text": part["refusal"]} if isinstance(part, Mapping) and "refusal" in part else part for part in content
    ]
    content = [{"text": IMAGE} if is_image(part) else part for part in content]
    for index, part in enumerate(content):
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise InputError(
                f'{where}[{index}] of type {kind!r:.40} has no text; expected {{"type": "text", "text": ...}}'
            )
    texts = [part["text"] for part in content]
    return "".join("\n" * bool(at and IMAGE not in texts[at - 1 : at + 1]) + text for at, text in enumerate(texts))


def _checked_call(call: Any, where: str) -> Message:
    if not isinstance(call, Mapping) and hasattr(call, "name") and hasattr(call, "arguments"):
        call = {"name": call.name, "arguments": call.arguments}  # a ToolCall of an earlier reply
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f'{where} has no name; expected {{"function": {{"name": ..., "arguments": ...}}}}')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the arguments of {where} are not valid JSON: {error}") from None
    if not isinstance(arguments, Mapping):
        raise InputError(f"the arguments of {where} are of type {type(arguments).__name__}; expected a JSON object")
    identity = {} if call.get("id") is None else {"id": call["id"]}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
