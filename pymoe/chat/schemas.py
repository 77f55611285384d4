"""JSON schemas before they become grammars: how deep they go, and what of them llguidance can enforce."""

import json
from collections.abc import Iterator, Mapping
from graphlib import TopologicalSorter
from typing import Any
from urllib.parse import unquote

import numpy as np

from pymoe.errors import InputError

Schema = Mapping[str, Any]

#: Levels of JSON, counted through references. llguidance recurses as deep, and overflows a stack at about 2,500.
MAX_DEPTH = 1024
_SKELETON_DEPTH = 16
_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
#: llguidance takes a bound as a float that it can turn into an int64, and nests a group for each leading zero.
_LARGEST_BOUND, _SMALLEST_BOUND = 2**63 - 1024, 1e-60
_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
#: No reply is this long, so a greater limit on a length says nothing.
_ENDLESS = 1 << 24
#: Keywords that generators write, with values at which they say nothing.
_IDLE: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": ({"type": "string"}, {}, True),
    "format": ("binary", "password", "path"),
}


def check_depth(schema: Any) -> None:
    """A path may pass each definition once, so it is bounded by the longest run of groups that refer to each other."""
    depth, references = _outline(schema)
    numbers, depths, edges, waiting = {id(schema): 0}, [depth], [], [(0, references)]
    while waiting:
        source, references = waiting.pop()
        for reference in references:
            if (target := referent(schema, reference)) is None:  # an anchor or an address may lead anywhere
                return _check(depth * (1 + sum("$ref" in part for _, part in _objects(schema))))
            if id(target) not in numbers:
                numbers[id(target)], (own, further) = len(depths), _outline(target)
                waiting.append((len(depths), further))
                depths.append(own)
            edges.append((source, numbers[id(target)]))
    _check(sum(depths) if sum(depths) <= MAX_DEPTH or not edges else _longest_path(depths, edges))


def referent(root: Any, reference: str) -> Any:
    """What a JSON pointer such as `#/$defs/Town` points to, or None."""
    head, *steps = unquote(reference).split("/")
    for step in steps:
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, Mapping) else None
    return root if head == "#" else None


def within_reach(schema: Schema) -> Schema:
    """A copy without the limits of machine types, at which llguidance fails. What fits it also fits `schema`."""
    copy = json.loads(json.dumps(dict(schema)))
    for part in _subschemas(copy):
        for key, value in list(part.items()):
            is_number = type(value) in (int, float)
            is_endless = key in ("maxLength", "maxItems", "maxProperties") and is_number and value >= _ENDLESS
            if is_endless or value in _IDLE.get(key, ()):
                del part[key]
            elif key in _INWARD and is_number and value * _INWARD[key] < -_LARGEST_BOUND:
                part[key] = -_LARGEST_BOUND * _INWARD[key]
            elif key in _INWARD and is_number and 0 < abs(value) < _SMALLEST_BOUND:
                part[key] = _SMALLEST_BOUND * _INWARD[key] if value * _INWARD[key] > 0 else 0
    return copy


def standalone(schema: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, which holds what it refers to."""
    if not any("$ref" in part for part in _subschemas(schema)):
        return schema
    inner = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    copy = json.loads(json.dumps({"allOf": [inner if schema is root else schema], "$defs": {"root": inner}}))
    for part in _subschemas(copy):
        if isinstance(part.get("$ref"), str) and part["$ref"].partition("/")[0] == "#":
            part["$ref"] = "#/$defs/root" + part["$ref"][1:]
    return copy


def skeleton(schema: Any, depth: int = 0) -> dict[str, Any]:
    """Only its types and properties, which can always be enforced."""
    if not isinstance(schema, Mapping) or depth > _SKELETON_DEPTH:
        return {}
    kept: dict[str, Any] = {"type": schema["type"]} if schema.get("type") in _TYPES else {}
    if isinstance(listed := schema.get("properties"), Mapping):
        kept["properties"] = {key: skeleton(part, depth + 1) for key, part in listed.items()}
        required = schema.get("required")
        kept["required"] = [key for key in listed if isinstance(required, list) and key in required]
    return kept | ({"items": skeleton(schema["items"], depth + 1)} if "items" in schema else {})


def _check(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(
            f"the schema may nest {depth} levels deep through its references; expected {MAX_DEPTH} at most"
        )


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    waiting = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), list):
            waiting += part
        elif isinstance(part, dict):
            yield part
            for key, value in part.items():
                is_map = key in _MAPS_OF_SCHEMAS and isinstance(value, dict)
                waiting += value.values() if is_map else () if key in _DATA else [value]


def _objects(schema: Any) -> Iterator[tuple[int, Mapping[str, Any]]]:
    waiting = [(1, schema)]
    while waiting:
        level, value = waiting.pop()
        _check(level)
        if isinstance(value, Mapping):
            yield level, value
        members = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
        waiting += ((level + 1, member) for member in members if isinstance(member, Mapping | list | tuple))


def _outline(schema: Any) -> tuple[int, set[str]]:
    """Its own depth, and the references in it."""
    objects = list(_objects(schema))
    references = {part["$ref"] for _, part in objects if isinstance(part.get("$ref"), str)}
    return max((level for level, _ in objects), default=1), references


def _longest_path(depths: list[int], edges: list[tuple[int, int]]) -> int:
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(edges)), np.transpose(edges)), shape=(len(depths), len(depths)))
    count, groups = csgraph.connected_components(graph, connection="strong")
    longest, targets = np.bincount(groups, depths), {group: set[int]() for group in range(count)}
    for source, target in groups[np.array(edges)].tolist():
        targets[source] |= {target} - {source}
    for group in TopologicalSorter(targets).static_order():
        longest[group] += max((longest[target] for target in targets[group]), default=0)
    return int(longest.max())
