"""The grammar of a reply in each format: the plainest way to write what the format's parser reads."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from pymoe.errors import InputError
from pymoe.text.lark import Lark
from pymoe.text.replies import deepseek, harmony_xml
from pymoe.text.replies.formats import opens_reasoning
from pymoe.text.replies.gemma import QUOTE
from pymoe.text.replies.harmony import END, START
from pymoe.text.replies.values import Schema, parameter_kinds, properties, referent

_NEWLINES = r"/\n{1,2}/?"


def reasoning(g: Lark, format: str, template: str, prompt: str) -> str:
    """The reasoning that may, or must, come first."""
    if format.startswith("harmony"):
        return f"({g.literal(harmony_xml.ANALYSIS)} {g.text_through(END)} {g.literal(START)})?"
    opening, closing = ("<|channel>thought", "<channel|>") if format == "gemma4" else ("<think>", "</think>")
    rest = g.text_through(closing) + ("" if format == "gemma4" else f" {_NEWLINES}")
    if opens_reasoning(format, prompt):
        return rest
    first = _NEWLINES if format == "glm" else ""
    if format == "llama" or opening not in template or prompt.rstrip().endswith(closing):
        return first
    return f"{first} ({g.literal(opening)} {rest})?"


def json_answer(g: Lark, format: str, schema: Any) -> str:
    answer = g.json(schema, indented=True)
    if not format.startswith("harmony"):
        return answer
    return f"{g.either(map(g.literal, (harmony_xml.FINAL, harmony_xml.FINAL_JSON)))} {answer}"


def tool_calls(g: Lark, format: str, template: str, tools: Mapping[str, Schema], parallel: bool) -> str:
    """One call of any of `tools`, or with `parallel` several, where the format has room for them."""
    opening, closing = "", ""
    separator: str | None = "\n"
    if format == "harmony-xml":
        separator = END + START
    elif format in ("harmony", "llama"):
        separator = None
    elif format == "gemma4":
        separator = ""
    elif format == "granite":
        opening, separator, closing = "<|tool_call|>[", ", ", "]"
    elif format == "deepseek":
        opening, separator, closing = deepseek.CALLS_BEGIN, "", deepseek.CALLS_END
    elif format == "deepseek-dsml":
        outer = _dsml_outer_tag(template)
        opening, separator, closing = outer + "\n", "", "</" + outer[1:]
    call = g.either(_call(g, format, template, name, schema) for name, schema in tools.items())
    more = f"({g.literal(separator)} {call})*" if parallel and separator is not None else ""
    first = _NEWLINES if format == "deepseek-dsml" else ""
    return f"{first} {g.literal(opening)} {call} {more} {g.literal(closing)}"


def _call(g: Lark, format: str, template: str, name: str, schema: Schema) -> str:
    def around(before: str, arguments: str, after: str = "") -> str:
        return f"{g.literal(before)} {arguments} {g.literal(after)}"

    def as_json() -> str:
        return g.json({**schema, "type": "object", "additionalProperties": schema.get("additionalProperties", False)})

    def tagged(opening: Callable[[str, bool], str], closing: str, after: str = "") -> str:
        return _tagged_arguments(g, schema, opening, closing, after, text_unions=format != "deepseek-dsml")

    quoted = json.dumps(name, ensure_ascii=False)
    match format:
        case "harmony-xml":
            # A newline stands between parameters, and none after the last.
            arguments = tagged(lambda key, _: f'{harmony_xml.OPEN}{key}">\n', harmony_xml.CLOSE, g.literal("\n") + "?")
            return around(f" to={name}{harmony_xml.CALL_HEADER}", arguments)
        case "harmony":
            return around(f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>", as_json())
        case "gemma4":
            return around(f"<|tool_call>call:{name}", _GemmaValues(g, schema).object(schema), "<tool_call|>")
        case "hermes":
            return around(f'<tool_call>\n{{"name": {quoted}, "arguments": ', as_json(), "}\n</tool_call>")
        case "qwen-xml":
            arguments = tagged(lambda key, _: f"<parameter={key}>\n", "\n</parameter>\n")
            return around(f"<tool_call>\n<function={name}>\n", arguments, "</function>\n</tool_call>")
        case "glm":
            gap = "\n" if "</arg_key>\n" in template else ""  # 4.7 has no newlines
            arguments = tagged(
                lambda key, _: f"<arg_key>{key}</arg_key>{gap}<arg_value>", "</arg_value>", g.literal(gap)
            )
            return around(f"<tool_call>{name}{gap}", arguments, "</tool_call>")
        case "deepseek" if "```json" in template:
            header = f"{deepseek.CALL_BEGIN}function{deepseek.SEPARATOR}{name}\n```json\n"
            return around(header, as_json(), f"\n```{deepseek.CALL_END}")
        case "deepseek":
            return around(f"{deepseek.CALL_BEGIN}{name}{deepseek.SEPARATOR}", as_json(), deepseek.CALL_END)
        case "deepseek-dsml":
            prefix = deepseek.DSML_PREFIXES[_dsml_outer_tag(template)]
            arguments = tagged(
                lambda key, is_text: f'<{prefix}parameter name="{key}" string="{json.dumps(is_text)}">',
                f"</{prefix}parameter>\n",
            )
            return around(f'<{prefix}invoke name="{name}">\n', arguments, f"</{prefix}invoke>\n")
        case "granite":
            return around(f'{{"name": {quoted}, "arguments": ', as_json(), "}")
        case "llama":
            return around(f'{{"name": {quoted}, "parameters": ', as_json(), "}")
    raise InputError("a tool call cannot be required: the model's chat template has no known format for calls")


def _dsml_outer_tag(template: str) -> str:
    if "function_calls" in template:
        return "<｜DSML｜function_calls>"
    return "<｜DSML｜ calls>" if " invoke name=" in template else "<｜DSML｜tool_calls>"


def _tagged_arguments(
    g: Lark, tool: Schema, opening: Callable[[str, bool], str], closing: str, after: str, text_unions: bool
) -> str:
    """The parameters in their declared order, each followed by the expression `after`.

    With `text_unions`, whatever may be a string is written as bare text.
    """
    parts = []
    for key, schema in properties(tool).items():
        kinds = parameter_kinds(tool, key)
        is_text = "string" in kinds if text_unions else kinds == {"string"}
        if not is_text:
            value = f"{g.json(schema, tool)} {g.literal(closing)}"
        elif choices := _choices(schema, tool):
            value = g.either(g.literal((c if isinstance(c, str) else json.dumps(c)) + closing) for c in choices)
        else:
            value = g.text_through(closing)
        parts.append(f"({g.literal(opening(key, is_text))} {value} {after}){'' if _is_required(tool, key) else '?'}")
    return " ".join(parts)


def _is_required(schema: Schema, key: str) -> bool:
    return isinstance(schema.get("required"), list) and key in schema["required"]


def _choices(schema: Any, root: Schema) -> list[Any]:
    """The values that a schema lists, if it does."""
    if isinstance(schema, Mapping) and isinstance(schema.get("$ref"), str):
        schema = referent(root, schema["$ref"])
    if not isinstance(schema, Mapping):
        return []
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


class _GemmaValues:
    """Gemma-4's notation for the values that the parts of one tool's schema allow."""

    def __init__(self, g: Lark, root: Schema) -> None:
        self._g = g
        self._root = root
        self._referents: dict[str, str] = {}
        self._string = f"{g.literal(QUOTE)} {g.text_through(QUOTE)}"
        self._any = g.rule()
        self._any_object = self._listed("{", f'/[A-Za-z_][A-Za-z0-9_]*/ ":" {self._any}', "}")
        scalar = g.json({"type": ["number", "boolean", "null"]})
        g.rule(" | ".join([self._string, scalar, self._listed("[", self._any, "]"), self._any_object]), self._any)

    def object(self, schema: Schema) -> str:
        """The properties by name, as the template orders them."""
        # From the last backwards: the members still to come if one has been written, and if none has.
        later = first = ""
        for key in sorted(properties(schema), reverse=True):
            member = f"{self._g.literal(key + ':')} {self._value(properties(schema)[key])}"
            if _is_required(schema, key):
                first, later = self._g.rule(f"{member} {later}"), self._g.rule(f'"," {member} {later}')
            else:
                first = self._g.rule(f"{member} {later} | {first}" if first else f"({member})?")
                later = self._g.rule(f'("," {member})? {later}')
        return f'"{{" {first} "}}"'

    def _value(self, schema: Any) -> str:
        g = self._g
        if not isinstance(schema, Mapping):
            return self._any
        if isinstance(reference := schema.get("$ref"), str):
            if reference not in self._referents:
                self._referents[reference] = name = g.rule()
                g.rule(self._value(referent(self._root, reference)), name)
            return self._referents[reference]
        if isinstance(options := schema.get("anyOf", schema.get("oneOf")), list):
            return g.either(map(self._value, options))
        if (choices := _choices(schema, self._root)) and not any(isinstance(c, (list, dict)) for c in choices):
            return g.either(g.literal(QUOTE + c + QUOTE if isinstance(c, str) else json.dumps(c)) for c in choices)
        match schema.get("type", "object" if "properties" in schema else None):
            case list(names):
                return g.either(self._value({**schema, "type": name}) for name in names)
            case "string":
                return self._string
            case "array":
                return self._listed("[", self._value(schema.get("items")), "]")
            case "object":
                return g.rule(self.object(schema)) if properties(schema) else self._any_object
            case None:
                return self._any
        return g.json(schema, self._root)

    def _listed(self, opening: str, item: str, closing: str) -> str:
        return self._g.rule(f'"{opening}" ({item} ("," {item})*)? "{closing}"')
