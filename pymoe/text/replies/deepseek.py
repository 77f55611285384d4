"""DeepSeek's formats: JSON between control tokens up to V3.1, and DSML tags from V3.2 on."""

from pymoe.text.replies.reply import ToolCall
from pymoe.text.replies.scanner import Reading, Unreadable
from pymoe.text.replies.tagged import TaggedParser
from pymoe.text.replies.values import strict_json

CALLS_BEGIN, CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL_BEGIN, CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
SEPARATOR = "<｜tool▁sep｜>"
#: What all tags start with, by the outer tag of V3.2, V4 and V4.1.
DSML_PREFIXES = {
    "<｜DSML｜function_calls>": "｜DSML｜",
    "<｜DSML｜tool_calls>": "｜DSML｜",
    "<｜DSML｜ calls>": "｜DSML｜ ",
}


class DeepSeekParser(TaggedParser):
    call_markers = (CALLS_BEGIN,)

    def _read_calls(self, marker: str) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.skip()
        yield from scanner.expect(CALL_BEGIN)
        while True:
            name = yield from scanner.before(SEPARATOR, "<")
            yield from scanner.skip()
            fenced = not (yield from scanner.peek("{"))
            if fenced:  # V3 and R1 put the call's type before the separator
                name = yield from scanner.before("```json", "<")
                yield from scanner.skip()
            arguments = strict_json((yield from scanner.bracketed()))
            if not isinstance(arguments, dict):
                raise Unreadable
            if fenced:
                yield from self._close("```")
            yield from self._close(CALL_END)
            self._add_calls(ToolCall(name.strip(), arguments))
            yield from scanner.skip()
            if not (yield from scanner.take(CALL_BEGIN)):
                break
        yield from self._close(CALLS_END)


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
                text = yield from scanner.before(f"</{prefix}parameter>")
                arguments[key] = text if is_string else strict_json(text.strip())
                yield from scanner.skip()
            self._add_calls(ToolCall(name, arguments))
            yield from scanner.skip()
            if not (yield from scanner.take(invoke)):
                break
        yield from self._close("</" + marker[1:])
