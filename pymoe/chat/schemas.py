"""JSON schemas before they become grammars: how deep they go, and what of them to keep if not all can be enforced."""

from collections.abc import Iterator, Mapping
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from pymoe.chat.values import Schema, referent
from pymoe.errors import InputError

#: Levels of JSON, counted through references. llguidance recurses as deep, and overflows a stack at about 2,500.
MAX_DEPTH = 1024
LENIENCY = {"lenient": True, "coerce_one_of": True}
_SKELETON_DEPTH = 16
_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")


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


def leniently(schema: Schema) -> Schema:
    """llguidance then passes over keywords that it does not know."""
    return {**schema, "x-guidance": LENIENCY}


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
