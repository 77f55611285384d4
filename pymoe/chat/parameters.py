"""What a tool's JSON schema allows, with its references and combinations resolved."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from pymoe.chat.schemas import Schema, referent
from pymoe.chat.values import Tools, kind_of, tool_schemas

#: Plain schemas, of which a value must fit one. Each has one `type`, and of that type's keywords only those below.
#: It may have an `enum`, and what could not be resolved is left in an `allOf`.
Options = list[dict[str, Any]]

_NUMBER, _SCHEMA = (int, float), (Mapping, bool)
_BOUNDS = dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), _NUMBER)
#: For each type, its keywords and what their values must be.
_KEYWORDS: dict[str, Mapping[str, Any]] = {
    "string": {"pattern": str, "format": str, "minLength": int, "maxLength": int},
    "number": _BOUNDS,
    "integer": _BOUNDS,
    "boolean": {},
    "null": {},
    "array": {
        "items": (*_SCHEMA, list),
        "prefixItems": list,
        "additionalItems": _SCHEMA,
        "minItems": int,
        "maxItems": int,
    },
    "object": {
        "properties": Mapping,
        "required": list,
        "additionalProperties": _SCHEMA,
        "patternProperties": Mapping,
        "minProperties": int,
        "maxProperties": int,
    },
}
_IMPLIED_TYPES = {
    "properties": "object",
    "items": "array",
    "pattern": "string",
    "minLength": "string",
    "maxLength": "string",
}
_EVERY_TYPE = tuple(name for name in _KEYWORDS if name != "integer")
#: Combinations multiply, so a schema is resolved only this deep, and with this many pairs of options.
_MAX_DEPTH, _MAX_PAIRS = 64, 1 << 16


class Parameters:
    """The schema of one tool's arguments."""

    def __init__(self, schema: Schema, is_strict: bool = False) -> None:
        self.schema, self.is_strict = schema, is_strict
        self._resolved: dict[int, tuple[Any, Options]] = {}
        self._pairs = 0

    @cached_property
    def arguments(self) -> Options:
        """A tool that lists its parameters, or has no schema, takes no others unless it says so."""
        return [
            {"additionalProperties": "type" in self.schema and "properties" not in option} | option
            for option in self.options({**self.schema, "type": "object"})
        ]

    @cached_property
    def keys(self) -> list[str]:
        return list({key: None for option in self.arguments for key in option.get("properties", ())})

    def kinds(self, key: str) -> frozenset[str]:
        """The kinds of JSON value that a parameter allows."""
        return kinds(self.member(self.arguments, key))

    def member(self, options: Options, key: str) -> Options:
        """What `key` may hold in an object that fits `options`."""
        listed = [option["properties"][key] for option in options if key in option.get("properties", ())]
        return self._union(listed or (option.get("additionalProperties", True) for option in options))

    def item(self, options: Options) -> Options:
        return self._union(option.get("items", True) for option in options if option["type"] == "array")

    def options(self, schema: Any, depth: int = 0) -> Options:
        if id(schema) not in self._resolved:
            self._resolved[id(schema)] = schema, []  # a schema that is its own option adds nothing
            self._resolved[id(schema)] = schema, [] if schema is False else self._resolve(schema, depth + 1)
        return self._resolved[id(schema)][1]

    def _union(self, schemas: Iterable[Any], depth: int = 0) -> Options:
        return list({id(option): option for schema in schemas for option in self.options(schema, depth)}.values())

    def _resolve(self, schema: Any, depth: int) -> Options:
        schema = schema if isinstance(schema, Mapping) else {}
        parts = list(schema["allOf"]) if isinstance(schema.get("allOf"), list) else []
        parts += [referent(self.schema, schema["$ref"])] if isinstance(schema.get("$ref"), str) else []
        unions = [[part] for part in parts]
        unions += [schema[key] for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)]
        options = _own_options(schema)
        unresolved = [option | {"allOf": [schema]} for option in options]
        if None in parts or depth > _MAX_DEPTH:
            return unresolved
        for others in (self._union(union, depth) for union in unions):
            self._pairs += len(options) * len(others)
            if self._pairs > _MAX_PAIRS:
                return unresolved
            options = [both for one in options for other in others if (both := _intersection(one, other))]
        return options + [{"type": "null"}] * (schema.get("nullable") is True)  # as OpenAPI 3.0 says it


class OfferedTools(dict[str, Parameters]):
    """The tools of an OpenAI list, by name."""

    def __init__(self, tools: Tools | None) -> None:
        schemas = tool_schemas(tools)
        strict = {function["name"] for tool in tools or () if (function := tool.get("function", tool)).get("strict")}
        super().__init__({name: Parameters(schema, name in strict) for name, schema in schemas.items()})

    @cached_property
    def spellings(self) -> dict[str, str]:
        """The names by what a model may write: it may add other formats' prefix, or leave out the tool's own."""
        meanings = defaultdict(list)
        for name in self:
            for bare in {name, name.partition(".")[2] or name}:
                meanings[bare].append(name)
        clear = {
            prefix + bare: names[0]
            for bare, names in meanings.items()
            for prefix in ("", "functions.")
            if not names[1:]
        }
        return clear | {name: name for name in self}


def kinds(options: Options) -> frozenset[str]:
    """The kinds of JSON value among them. A schema that allows nothing tells nothing."""
    return frozenset(map(_kind, [option["type"] for option in options] or _EVERY_TYPE))


def _kind(type: str) -> str:
    return "number" if type == "integer" else type


def _own_options(schema: Schema) -> Options:
    """What a schema allows by its own keywords, without those that it refers to or combines."""
    declared = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    types = [name for name in _KEYWORDS if name in declared]
    types = types or [name for key, name in _IMPLIED_TYPES.items() if key in schema][:1] or list(_EVERY_TYPE)
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    options = []
    for name in types:
        option = {key: schema[key] for key, wanted in _KEYWORDS[name].items() if isinstance(schema.get(key), wanted)}
        if isinstance(values, list):
            option["enum"] = [value for value in values if kind_of(value) == _kind(name)]
        options += [option | {"type": name}] if option.get("enum", True) else []
    return options


def _intersection(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any] | None:
    """The option that both allow, if there is one."""
    if _kind(one["type"]) != _kind(other["type"]):
        return None
    both, unmerged = one | other, []
    for key in (key for key in one if key in other and one[key] != other[key]):
        if key == "type":
            both[key] = "integer"
        elif key == "enum":
            both[key] = [value for value in one[key] if value in other[key]]
        elif key in ("required", "allOf"):
            both[key] = one[key] + other[key]
        elif key == "properties":
            twice = {name: {"allOf": [one[key][name], other[key][name]]} for name in one[key] if name in other[key]}
            both[key] = one[key] | other[key] | twice
        else:
            unmerged.append({key: one[key]})
    for option in one, other:  # what it says of other properties also holds for those that only its partner lists
        is_widened = len(both.get("properties", ())) > len(option.get("properties", ()))
        unmerged += [option] if is_widened and option.get("additionalProperties", True) is not True else []
    if unmerged:
        both["allOf"] = both.get("allOf", []) + unmerged
    return both if both.get("enum", True) else None
