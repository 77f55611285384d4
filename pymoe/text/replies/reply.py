"""A parsed reply, and the pieces in which it streams."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True)
class Delta:
    """More content, more reasoning, or one whole tool call. Exactly one of the three is set."""

    content: str = ""
    reasoning: str = ""
    tool_call: ToolCall | None = None
