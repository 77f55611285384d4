"""Tools' arguments: strict JSON, and bare text that takes its type from the tool's schema."""

import ast
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from pymoe.chat.scanner import WHITESPACE, Unreadable
from pymoe.chat.schemas import Schema
from pymoe.errors import InputError
from pymoe.results import ToolCall

Tools = Sequence[Mapping[str, Any]]

_KIND_OF_TYPE = {
    str: "string", int: "number", float: "number", bool: "boolean", type(None): "null", list: "array", dict: "object",
}  # fmt: skip


def tool_schemas(tools: Tools | None) -> dict[str, Schema]:
    """The parameters of each tool in an OpenAI list, by the tool's name."""
    if tools is None:
        return {}
    if not isinstance(tools, (list, tuple)):
        raise InputError(f"tools is of type {type(tools).__name__}; expected a list")
    schemas = {}
    for index, tool in enumerate(tools):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
            raise InputError(
                f'tools[{index}] has no name; expected {{"type": "function", "function": {{"name": ...}}}}'
            )
        schema = function.get("parameters") or {}
        if not isinstance(schema, Mapping) or not isinstance(schema.get("properties") or {}, Mapping):
            raise InputError(f"the parameters of tools[{index}] are malformed; expected the JSON schema of an object")
        schemas[function["name"]] = schema
    return schemas


def kind_of(value: Any) -> str:
    """Its JSON type, with integers among the numbers."""
    return _KIND_OF_TYPE.get(type(value), "string")


def strict_json(text: str) -> Any:
    """The value of JSON that has no space around it and can be written out again as UTF-8."""
    if text != text.strip(WHITESPACE):
        raise Unreadable
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise Unreadable from None
    return value


def loose_json(text: str) -> Any:
    """Also with space around it, line breaks in its strings, or Python's quotes, words and trailing commas."""
    try:
        try:
            value = json.loads(text, strict=False)
        except ValueError:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of escapes such as \d
                value = ast.literal_eval(_JsonWords().visit(ast.parse(text.strip(), mode="eval")))
            if isinstance(value, tuple):  # "1,000" is no list
                raise Unreadable from None
        return strict_json(json.dumps(value))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise Unreadable from None


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(json.loads(node.id)) if node.id in ("true", "false", "null") else node


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := loose_json(text), dict):
        raise Unreadable
    return value


def call_from_object(value: Any) -> ToolCall:
    """Reads `{"name": ..., "arguments": ...}`, as the JSON formats write a call."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise Unreadable
    # An object that has a name and other fields, but no arguments, is data about the tool.
    arguments = value.get("arguments", value.get("parameters", {} if value.keys() <= {"name", "type"} else None))
    if isinstance(arguments, str):
        arguments = loose_json(arguments)
    if not isinstance(arguments, dict):
        raise Unreadable
    return ToolCall(value["name"], arguments)


def typed_value(text: str, kinds: frozenset[str], as_json: str | None = None) -> Any:
    """The value of bare `text` where `kinds` are allowed. `as_json` stands in for it when it is tried as JSON."""
    if kinds == {"string"}:
        return text
    if "string" not in kinds:
        return loose_json(text if as_json is None else as_json)
    try:
        value = strict_json(text if as_json is None else as_json)
    except Unreadable:
        return text
    return value if kind_of(value) in kinds - {"string"} else text
