"""LFM2, and Llama 3 and 4: calls as a Python list, `[NAME(KEY=VALUE)]`, or for Llama as bare JSON objects."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from pymoe.chat.format import REPLY_START, Format
from pymoe.chat.lark import Lark, quoted
from pymoe.chat.layouts import JsonObjects, Layout
from pymoe.chat.notations import JsonOrPython
from pymoe.chat.parameters import OfferedTools, Parameters
from pymoe.chat.scanner import WHITESPACE, Reading, Scanner, Unreadable
from pymoe.chat.tagged import TaggedParser
from pymoe.chat.values import loose_json

_PYTHON_TAGS = ("<|python_tag|>", "<|python_start|>", "<|python_end|>")
#: LFM2's templates escape nothing in an argument's string, so a quote ends it only before a comma or parenthesis.
_STRINGS = " | ".join(r"/(?s:Q([^Q\\]|Q*\\.|Q+[^Q\\,)])*Q+)/".replace("Q", quote) for quote in "\"'")


class PythonCalls(Layout):
    """Arguments are literals. Nothing is evaluated."""

    def written_body(self, name: str, arguments: Mapping[str, Any]) -> str:
        spelt = {
            key: json.dumps(v, ensure_ascii=False) if isinstance(v, str) else repr(v) for key, v in arguments.items()
        }
        return f"{name}({', '.join(map('='.join, spelt.items()))})"

    def body(self, g: Lark, name: str, tool: Parameters) -> str:
        values = JsonOrPython(g, tool)

        def member(key: str, schema: Any) -> str:
            is_text = {"type": "string"} in tool.options(schema)
            return f'{key} "=" ({values.value(schema)}{f" | {_STRINGS}" * is_text})'

        return f'{quoted(name)} "(" {values.arguments(member, values.comma)} ")"'

    def read_arguments(self, scanner: Scanner, tool: Parameters, tools: OfferedTools) -> Reading[dict[str, Any]]:
        arguments: dict[str, Any] = {}
        yield from scanner.expect("(")
        while True:
            yield from scanner.skip()
            if (yield from scanner.take(")")):
                return arguments
            key = yield from scanner.before("=", *",()\"'")
            yield from scanner.skip()
            arguments[key.rstrip()] = yield from _read_literal(scanner)
            yield from scanner.skip()
            if (yield from scanner.expect(",", ")")) == ")":
                return arguments


def _read_literal(scanner: Scanner) -> Reading[Any]:
    if quote := (yield from scanner.take('"', "'", '"""', "'''")):
        text, space = (yield from scanner.quoted(quote)), (yield from scanner.skip())
        while not (yield from scanner.peek(",", ")")):
            text += quote + space + (yield from scanner.quoted(quote))
            space = yield from scanner.skip()
        escaped = re.sub(
            r'\\.|(["\x00-\x1f])', lambda m: json.dumps(m[1])[1:-1] if m[1] else m[0], text, flags=re.DOTALL
        )
        with suppress(Unreadable):
            return loose_json(f'"{escaped}"')
        return text  # as in C:\users, its backslashes are no escapes
    if (yield from scanner.peek(*"{[(")):
        return loose_json(f"[{(yield from scanner.bracketed())}]")[0]
    text, ending = yield from scanner.until(",", ")")
    scanner.give_back(ending)
    return loose_json(text)


class LlamaParser(TaggedParser):
    """No marker announces a call. It opens the reply, or follows one of the Python tags."""

    def _read(self) -> Reading[None]:
        scanner = self._scanner
        if not self._tools:
            yield from scanner.stream(self._content.write)
            return
        while True:
            self._content.write((yield from scanner.skip()))
            while (yield from scanner.peek("{", "[")) and (yield from self._try_calls("")):
                yield from scanner.skip(WHITESPACE + ";,")
            if not (yield from scanner.stream(self._content.write, *_PYTHON_TAGS)):
                return


class Llama(Format):
    parser_type = LlamaParser

    def openings(self, names: Collection[str]) -> dict[str, str]:
        heads = [f'{{"name": {json.dumps(name, ensure_ascii=False)}' for name in names]
        return {before + head: head for head in heads for before in (REPLY_START, *_PYTHON_TAGS[::2])}


LLAMA = Llama(
    name="llama",
    signs=(("ipython", "<|start_header_id|>"), ("ipython", "<|header_start|>")),
    layouts=(JsonObjects(separator="; ", arguments_key="parameters"), PythonCalls(is_list=True)),
    thinking=None,
    learns=False,
)
LFM2 = Format(
    name="lfm2",
    signs=(("<|tool_call_start|>",), ("<|tool_list_start|>",), ("List of tools: ", "<|im_start|>")),
    layouts=(
        PythonCalls("<|tool_call_start|>", after_call="<|tool_call_end|>", is_list=True),
        JsonObjects("<|tool_call_start|>", after_call="<|tool_call_end|>", is_list=True),  # if the prompt asks for JSON
    ),
)
