"""Llama 3 and 4: no marker announces a call. It is a JSON object, or a Python list, that opens the reply."""

import ast
import json
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pymoe.chat.format import REPLY_START, Format, json_call
from pymoe.chat.lark import Lark
from pymoe.chat.scanner import WHITESPACE, Reading, Unreadable
from pymoe.chat.tagged import TaggedParser
from pymoe.chat.values import Schema, call_from_object, loose_json
from pymoe.results import ToolCall

_PYTHON_TAGS = ("<|python_tag|>", "<|python_start|>", "<|python_end|>")


class LlamaParser(TaggedParser):
    def _read(self) -> Reading[None]:
        scanner = self._scanner
        if not self._tools:
            yield from scanner.stream(self._content.write)
            return
        while True:  # calls may also follow each of the tags
            self._content.write((yield from scanner.skip()))
            while (yield from scanner.peek("{", "[")) and (yield from self._try_calls("")):
                yield from scanner.skip(WHITESPACE + ";,")
            if not (yield from scanner.stream(self._content.write, *_PYTHON_TAGS)):
                return

    def _read_calls(self, marker: str) -> Reading[None]:
        scanner = self._scanner
        if not (yield from scanner.take("[")):
            self._add_calls(call_from_object(loose_json((yield from scanner.bracketed()))))
            return
        calls = []
        while True:
            yield from scanner.skip()
            name = yield from scanner.expect(*self._tools)
            calls.append(ToolCall(name, _keyword_arguments((yield from scanner.bracketed()))))
            yield from scanner.skip()
            if (yield from scanner.expect(",", "]")) == "]":
                break
        self._add_calls(*calls)


def _keyword_arguments(source: str) -> dict[str, Any]:
    """Reads `(key=literal, ...)`. Nothing is evaluated."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of escapes such as \d
            call = ast.parse("call" + source, mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
            raise Unreadable
        return loose_json(json.dumps({keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise Unreadable from None


class Llama(Format):
    name, parser, thinking, opening = "llama", LlamaParser, None, ""
    signs = ("ipython", "<|start_header_id|>"), ("ipython", "<|header_start|>")

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        named = ({"name": call["name"], "parameters": call["arguments"]} for call in calls)
        return "; ".join(json.dumps(call, ensure_ascii=False) for call in named)

    def openings(self, names: Collection[str]) -> dict[str, str]:
        heads = [f'{{"name": {json.dumps(name, ensure_ascii=False)}' for name in names]
        return {before + head: head for head in heads for before in (REPLY_START, *_PYTHON_TAGS[:1])}

    def call(self, g: Lark, name: str, schema: Schema) -> str:
        return json_call(g, name, schema, "parameters")
