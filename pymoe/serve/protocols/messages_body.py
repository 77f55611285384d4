"""A request in Anthropic's Messages, and the conversation that it holds."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any, Literal

from pydantic import Field

from pymoe.errors import InputError
from pymoe.serve.answer import Json
from pymoe.serve.bodies import Body, Unsupported, token_limit
from pymoe.serve.protocols.conversation import ConversationBody, without_old_reasoning
from pymoe.serve.protocols.notes import note, readable

#: Claude Code opens its system prompt with this line for Anthropic's accounts. It differs between conversations.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_SIGNED = "pymoe:"


class Effort(Body):
    effort: str | None = None


class OutputConfig(Effort):
    format: dict[str, Any] | None = None
    task_budget: Unsupported = None


class Turn(Body):
    role: str
    content: str | list[dict[str, Any]] = Field([])
    # For a system message alone.
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: Effort = Effort()


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class MessagesBody(ConversationBody):
    messages: list[Turn]
    system: str | list[dict[str, Any]] = ""
    max_tokens: int | None = token_limit("max_tokens")
    tools: list[dict[str, Any]] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: dict[str, Any] | None = None
    context_management: dict[str, Any] = Field({})

    def options(self) -> Json:
        for tool in self.tools:
            self._add(tool, is_deferred=bool(tool.get("defer_loading")))
        messages, given = self._conversation(), self.tool_choice
        choice = {"any": "required", "tool": {"function": {"name": given.name}}}.get(given.type, given.type)
        options = super().options() | self.asking(messages, self.toolbox.offered(choice), choice)
        if self.continue_final_message is None and messages:
            options["continue_final_message"] = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
        efforts = [turn.output_config.effort for turn in self.messages if turn.output_config.effort]
        options |= {"reasoning_effort": efforts[-1]} if efforts else {}
        return options | ({"parallel_tool_calls": False} if given.disable_parallel_tool_use else {})

    def formats(self) -> Json:
        return super().formats() | {"output_config": self.output_config.format, "output_format": self.output_format}

    def efforts(self) -> Json:
        return super().efforts() | {"output_config.effort": self.output_config.effort}

    def _conversation(self) -> list[Json]:
        system = [part for part in map(_without_billing, _blocks(self.system)) if part.get("text") != ""]
        messages = [{"role": "system", "content": system}] if system else []
        last = {turn.role: at for at, turn in enumerate(self.messages)}
        for at, turn in enumerate(self.messages):
            if turn.clear_at == "never" or at > last.get("user", 0):
                # Claude Code follows a question with thousands of tokens that its next conversation repeats.
                # In front of the question, they are part of the prefix that both share.
                place = len(messages) - (turn.role == "system" and _ends_in_reminded_question(messages))
                messages[place:place] = self._messages(turn, is_answered=at < last.get("assistant", 0))
        for edit in edits if isinstance(edits := self.context_management.get("edits") or [], list) else [edits]:
            messages = _edited(messages, edit)
        return messages

    def _messages(self, turn: Turn, is_answered: bool) -> Iterator[Json]:
        """A turn's results come first, as messages of their own.

        Reminders beside them become system messages, since a message from the user would end the model's turn.
        Those in front of a question become a message of their own, so that the question begins a message.
        A picture from the user is refused while it waits for an answer.
        """
        parts, thoughts, calls, has_results = [], [], [], False
        for block in _blocks(turn.content):
            match block:
                case {"type": "tool_result"}:
                    has_results = True
                    yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": self._result(block)}
                case {"type": "tool_use"}:
                    calls.append({"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")})
                case {"type": "thinking"}:
                    thoughts.append({"text": block.get("thinking") or _signed_text(block.get("signature"))})
                case {"type": "redacted_thinking"}:
                    thoughts.append({"text": note(block["type"])})
                case {"type": "tool_addition", "tool": {"definition": dict(tool)}}:
                    self._add(tool, is_deferred=True)
                    parts.append({"text": self.toolbox.load(tool.get("name"))})
                case {"type": "tool_addition", "tool": {"name": name}}:
                    parts.append({"text": self.toolbox.load(name)})
                case {"type": "tool_removal", "tool": {"name": name}}:
                    self.toolbox.remove(name)
                case _:
                    parts.append(block)
        role = turn.role
        if has_results and all(_is_reminder(part) or "text" not in part for part in parts):
            role = "system"
        elif role == "user" and 0 < (count := len(list(takewhile(_is_reminder, parts)))) < len(parts):
            yield {"role": role, "content": parts[:count]}
            parts = parts[count:]
        if parts or thoughts or calls or role != "system":
            content = readable(parts, is_question=role == "user" and not is_answered and not has_results)
            yield {"role": role, "content": content, "reasoning_content": thoughts or None, "tool_calls": calls}

    def _result(self, result: Json) -> Any:
        def loaded(part: Any) -> Any:
            is_tool = isinstance(part, dict) and part.get("type") == "tool_reference"
            return {"text": self.toolbox.load(part.get("tool_name"))} if is_tool else part

        content = result.get("content") or ""
        parts = readable(list(map(loaded, content))) if isinstance(content, list) else [{"text": content}]
        state = (
            "Error:"
            if result.get("is_error")
            else {"failed": "Error:", "running": "Still running:"}.get(str(result.get("status")))
        )
        return [{"text": state}, *parts] if state else parts

    def _add(self, tool: Json, is_deferred: bool) -> None:
        callers = tool.get("allowed_callers")
        if (kind := tool.get("type") or "custom") != "custom":
            self.toolbox.left_out.append(str(kind))
        elif isinstance(callers, list) and "direct" not in callers:  # only hosted code may call it
            self.toolbox.left_out.append("allowed_callers")
        elif not isinstance(name := tool.get("name"), str):
            raise InputError(f"a tool has the name {name!r:.40}; expected a string")
        else:
            description = tool.get("description")
            if examples := tool.get("input_examples"):
                description = f"{description or ''}\nExamples of its input: {json.dumps(examples, ensure_ascii=False)}"
            function = {"name": name, "description": description, "strict": tool.get("strict")}
            self.toolbox.add(tool, function | {"parameters": tool.get("input_schema")}, is_deferred)


def signature(hidden: str) -> str:
    """A thinking block's signature. Clients send it back, so it carries the reasoning that the block omits."""
    return _SIGNED + base64.b64encode(hidden.encode()).decode()


def _signed_text(signed: Any) -> str:
    with suppress(ValueError):
        if isinstance(signed, str) and signed.startswith(_SIGNED):
            return base64.b64decode(signed.removeprefix(_SIGNED)).decode()
    return ""  # another service's


def _blocks(content: str | list[Json]) -> list[Json]:
    return [{"text": content}] if isinstance(content, str) else content


def _is_reminder(part: Json) -> bool:
    return str(part.get("text")).lstrip().startswith("<system-reminder>")


def _ends_in_reminded_question(messages: list[Json]) -> bool:
    """Whether the last two messages are Claude Code's reminders, and the question that they came with."""
    match messages[-2:]:
        case [{"role": "user", "content": [first, *_]}, {"role": "user"}]:
            return _is_reminder(first)
    return False


def _without_billing(part: Json) -> Json:
    return part | {"text": _BILLING_LINE.sub("", text)} if isinstance(text := part.get("text"), str) else part


def _edited(messages: list[Json], edit: Any) -> list[Json]:
    """Apply an edit of `context_management`."""
    match edit:
        case {"type": str(kind), **rest} if kind.startswith("clear_thinking"):
            match rest.get("keep") or {"value": 1}:
                case "all" | {"type": "all"}:
                    return messages
                case {"value": int(turns)} if turns > 0:
                    return without_old_reasoning(messages, turns)
    raise InputError(f"context_management has the edit {edit!r:.60}; expected only clear_thinking")
