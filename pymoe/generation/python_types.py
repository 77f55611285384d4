"""What Python programs have in place of JSON schemas: classes as answers' formats, and functions as tools."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from pymoe.errors import InputError


def schema_of(kind: Any, what: str) -> dict[str, Any]:
    """The JSON schema of a class, or of a function's arguments."""
    from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter

    try:
        return _closed(TypeAdapter(kind).json_schema())
    except (PydanticUserError, PydanticUndefinedAnnotation, NameError, TypeError, ValueError) as error:
        raise InputError(f"{what} has no JSON schema: {str(error).splitlines()[0]:.200}") from None


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Allow only a class's own fields, unless it says otherwise. pydantic would drop whatever else a model wrote."""
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema


def parsed(kind: Any, text: str) -> Any:
    """An answer as an instance of its class. None if a validator of the class refuses it."""
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(kind).validate_json(text)
    except ValidationError:
        return None


def as_tool(tool: Mapping[str, Any] | Callable[..., Any]) -> Any:
    """A function or class in the shape of OpenAI's tools, with its docstring as the description."""
    if not callable(tool):
        return tool
    name = getattr(tool, "__name__", "")
    if not name.isidentifier():
        raise InputError(f"the tool {tool!r:.60} has no name; expected a function made with def")
    if (schema := schema_of(tool, f"the tool {name}")).get("type") != "object" and "$ref" not in schema:
        raise InputError(f"the tool {name} has arguments that cannot be given by name")
    description = inspect.cleandoc(tool.__doc__ or "")
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}
