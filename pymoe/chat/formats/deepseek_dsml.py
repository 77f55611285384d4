"""DeepSeek from V3.2 on: DSML tags."""

import json
from typing import Any

from pymoe.chat.format import NEWLINES, Format, tagged_arguments
from pymoe.chat.lark import Lark
from pymoe.chat.messages import Message
from pymoe.chat.scanner import Reading
from pymoe.chat.tagged import TaggedParser
from pymoe.chat.values import Schema, loose_json
from pymoe.results import ToolCall

#: What all tags start with, by the outer tag of V3.2, V4 and V4.1.
DSML_PREFIXES = {
    "<｜DSML｜function_calls>": "｜DSML｜",
    "<｜DSML｜tool_calls>": "｜DSML｜",
    "<｜DSML｜ calls>": "｜DSML｜ ",
}


class DsmlParser(TaggedParser):
    call_markers = tuple(DSML_PREFIXES)
    calls_close_reasoning = True

    def _read_calls(self, marker: str) -> Reading[None]:
        scanner, prefix = self._scanner, DSML_PREFIXES[marker]
        invoke, parameter = f'<{prefix}invoke name="', f'<{prefix}parameter name="'
        yield from scanner.skip()
        yield from scanner.expect(invoke)
        while True:
            name = yield from scanner.before('">', "\n")
            arguments = {}
            yield from scanner.skip()
            while (yield from scanner.expect(parameter, f"</{prefix}invoke>")) == parameter:
                key = yield from scanner.before('" string="', "\n")
                is_string = (yield from scanner.expect('true">', 'false">')) == 'true">'
                slips = {f"\n{tag}": tag for tag in (parameter, f"</{prefix}invoke>")}  # no text holds this token
                text = yield from self._bare_value(f"</{prefix}parameter>", slips, ())
                arguments[key] = text if is_string else loose_json(text.strip())
                yield from scanner.skip()
            self._add_calls(ToolCall(name, arguments))
            yield from scanner.skip()
            if not (yield from scanner.take(invoke)):
                break
        yield from self._close("</" + marker[1:])


class Dsml(Format):
    name, signs, parser = "deepseek-dsml", (("｜DSML｜",),), DsmlParser
    first, separator = "\n", ""

    def __init__(self, template: str = "") -> None:
        super().__init__(template)
        self.opening = list(DSML_PREFIXES)[0 if "function_calls" in template else 1 + (" invoke name=" in template)]
        self.closing, self._prefix = "</" + self.opening[1:], DSML_PREFIXES[self.opening]

    def adapt(self, messages: list[Message], variables: dict[str, Any]) -> None:
        _order_results(messages)

    def reasoning(self, g: Lark, prompt: str) -> str:
        return f"{super().reasoning(g, prompt)} {NEWLINES}"

    def call(self, g: Lark, name: str, schema: Schema) -> str:
        def opening(key: str, is_text: bool) -> str:
            return f'<{self._prefix}parameter name="{key}" string="{json.dumps(is_text)}">'

        arguments = tagged_arguments(g, schema, opening, f"</{self._prefix}parameter>\n", text_unions=False)
        return g.around(f'<{self._prefix}invoke name="{name}">\n', arguments, f"</{self._prefix}invoke>\n")


def _order_results(messages: list[Message]) -> None:
    """Puts the results that follow each assistant's turn in the order of its calls."""
    for index, message in enumerate(messages):
        if "tool_calls" not in message:
            continue
        ranks = {str(call["id"]): rank for rank, call in enumerate(message["tool_calls"]) if "id" in call}
        end = index + 1
        while end < len(messages) and messages[end]["role"] == "tool" and "tool_calls" not in messages[end]:
            end += 1
        results = messages[index + 1 : end]
        messages[index + 1 : end] = sorted(results, key=lambda m: ranks.get(str(m.get("tool_call_id")), len(ranks)))
