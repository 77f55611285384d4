"""From a conversation to a prompt, by the model's chat template."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from pymoe.errors import InputError, ModelError
from pymoe.text.messages import Message, adapt_messages, checked_messages, with_string_arguments, without_system_role
from pymoe.text.replies import ReplyParser, detect_format, reply_parser
from pymoe.text.replies.values import Tools, tool_schemas
from pymoe.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jinja2 import Template

_KEY = "tokenizer.chat_template"
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# A control token in a message is disarmed by this character after its first, and gets through the template so.
# The character is printable, so `repr` keeps it, and where a message really has it, it is doubled.
_MARK = "\U000130e0"
_MARKED = re.compile(f"{_MARK}({_MARK}?)")


class Prompt(NamedTuple):
    ids: list[int]
    text: str
    #: The index in `ids` at which the last message begins. The next turn is likely to share all before it.
    last_message_start: int


class ChatTemplate:
    """The chat template of a model file, or `source` in its place. A file without one gets ChatML."""

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer, source: str | None = None) -> None:
        self.tokenizer = tokenizer
        self._source = source or metadata.get(_KEY) or _CHATML
        self._tool_source = source or metadata.get(_KEY + ".tool_use") or self._source
        if not isinstance(self._source, str) or not isinstance(self._tool_source, str):
            raise ModelError(f"{_KEY} is not text; expected a Jinja template")
        self._compiled: dict[str, Template] = {}
        self._has_system_role: dict[str, bool] = {}

    def source(self, tools: Tools | None = None) -> str:
        """The template's text. Some files have a second one for conversations with tools."""
        return self._tool_source if tools else self._source

    def format(self, tools: Tools | None = None) -> str:
        """The name of the format in which the model will reply."""
        return detect_format(self.source(tools))

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Tools | None = None,
        *,
        ctx_size: int | None = None,
        **variables: Any,
    ) -> Prompt:
        """The prompt for the assistant's next turn. `variables`, such as `enable_thinking`, go to the template.

        One that is far beyond `ctx_size` is refused before it is tokenized.
        """
        source, format = self.source(tools), self.format(tools)
        given = {name: value for name, value in variables.items() if value is not None}
        if tool_schemas(tools):
            given["tools"] = [_full_tool(tool) for tool in tools or ()]
        if format.startswith("deepseek") and (switches := sorted(given.keys() & {"thinking", "enable_thinking"})):
            given = dict.fromkeys(("thinking", "enable_thinking"), given[switches[0]]) | given
        try:
            conversation, given = self._disarmed([checked_messages(messages), given])
            adapt_messages(conversation, format)
        except (RecursionError, TypeError):
            raise InputError("the conversation nests too deeply or holds a value that is not JSON") from None
        if any(message["role"] == "system" for message in conversation) and not self._knows_system_role(source):
            conversation = without_system_role(conversation)
        text = self._text(source, conversation, given)
        if ctx_size is not None:
            self.tokenizer.refuse_overlong(text, ctx_size)
        if format == "gemma4" and given.get("add_generation_prompt", True) and text.endswith("<turn|>\n"):
            text += "<|turn>model\n"  # the template closes a turn that had both content and calls
        return self._prompt(text, self._last_content_start(source, conversation, given, text), conversation[-1]["role"])

    def reply_parser(self, prompt: Prompt, tools: Tools | None = None, parallel: bool = True) -> ReplyParser:
        """The incremental parser of the reply to `prompt`. Without `parallel`, only the first call counts."""
        ends = [self.tokenizer.decode([token], special=True) for token in self.tokenizer.stop_ids]
        return reply_parser(self.format(tools), tools, prompt=prompt.text, parallel=parallel, end_markers=ends)

    def _text(self, source: str, messages: list[Message], given: Mapping[str, Any]) -> str:
        from pymoe.text.sandbox import Rejection, compile_template, render_template

        if source not in self._compiled:
            self._compiled[source] = compile_template(source)
        # The first DeepSeek templates know a turn with calls by this.
        if "message['content'] is none" in source and detect_format(source) == "deepseek":
            messages = [m | {"content": m["content"] or None} if "tool_calls" in m else m for m in messages]
        variables = {
            "add_generation_prompt": True,
            "bos_token": self._token_text(self.tokenizer.bos_id),
            "eos_token": self._token_text(self.tokenizer.eos_id),
            "strftime_now": lambda format: datetime.now().strftime(format),
            **given,
        }
        try:
            return render_template(self._compiled[source], variables | {"messages": messages})
        except Rejection as error:
            if not isinstance(error.__cause__, TypeError) or not any("tool_calls" in m for m in messages):
                raise
        # Those templates also add the arguments to a string.
        return render_template(self._compiled[source], variables | {"messages": with_string_arguments(messages)})

    def _token_text(self, token: int | None) -> str:
        return "" if token is None else self.tokenizer.decode([token], special=True)

    def _knows_system_role(self, source: str) -> bool:
        """Some templates reject a system message, and some drop it without a word."""
        if source not in self._has_system_role:
            probe = [{"role": "system", "content": _MARK}, {"role": "user", "content": "?"}]
            try:
                self._has_system_role[source] = _MARK in self._text(source, probe, {})
            except InputError:
                self._has_system_role[source] = not self._renders(source, probe[1:])
        return self._has_system_role[source]

    def _renders(self, source: str, messages: list[Message]) -> bool:
        try:
            self._text(source, messages, {})
        except InputError:
            return False
        return True

    def _last_content_start(self, source: str, messages: list[Message], given: Mapping[str, Any], text: str) -> int:
        """Where in `text` the last message's content is: where it parts from the text with other content."""
        other = "B" if messages[-1]["content"].lstrip().startswith("A") else "A"
        try:
            probe = self._text(source, [*messages[:-1], messages[-1] | {"content": other}], given)
        except InputError:
            return 0
        return bisect_left(range(len(text)), True, key=lambda last: not probe.startswith(text[: last + 1]))

    def _prompt(self, text: str, content_start: int, role: str) -> Prompt:
        """Tokenizes `text`. The last message begins at the special token that opens the header before its content."""
        ids: list[int] = []
        position = start = 0
        follows_role = False
        for piece in self.tokenizer.specials.split(text):
            if isinstance(piece, str):
                ids += self.tokenizer.encode(_rearmed(piece), add_special=False, parse_special=False)
                position += len(piece)
                follows_role = piece == role
                continue
            position += len(self.tokenizer.token_bytes(piece).decode())
            if position <= content_start and not follows_role:
                start = len(ids)
            ids.append(piece)
            follows_role = False
        whole = self.tokenizer.with_bos(ids)
        return Prompt(whole, _rearmed(text), start + len(whole) - len(ids))

    def _disarmed(self, value: Any) -> Any:
        """A copy of `value` in which no string holds a control token."""
        if isinstance(value, Mapping):
            return {self._disarmed(key): self._disarmed(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self._disarmed(item) for item in value]
        if not isinstance(value, str):
            return value
        text, pieces, position = value.replace(_MARK, _MARK * 2), [], 0
        while found := self.tokenizer.controls.find(text, position):
            pieces.append(text[position : found[0] + 1])
            position = found[0] + 1
        return _MARK.join([*pieces, text[position:]])


def _rearmed(text: str) -> str:
    return _MARKED.sub(r"\1", text)


def _full_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """A tool with the fields that OpenAI lets a client omit and templates rely on."""
    function = {key: value for key, value in tool.get("function", tool).items() if value is not None and key != "type"}
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {"type": "function", "function": function}
