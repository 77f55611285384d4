"""The tools of a conversation, which may gain and lose some as it goes."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from pymoe.errors import InputError
from pymoe.serve.answer import Json


@dataclass
class _Tool:
    #: As the client gave it, and as the model gets it.
    declared: Json
    function: Json
    #: The model can call those that are listed at the head of the prompt, and those that were loaded later.
    state: Literal["listed", "deferred", "loaded", "removed"]


class Toolbox:
    """A tool that is loaded midway is described at that point, since listing it at the head would lose the prefix."""

    def __init__(self) -> None:
        self._tools: dict[str, _Tool] = {}
        #: The types of hosted tools, which only the protocol's own service can run.
        self.left_out: list[str] = []

    def add(self, declared: Json, function: Json, is_deferred: bool) -> None:
        """A deferred tool stays hidden until it is loaded."""
        if (known := self._tools.get(function["name"])) is None or known.function != function or not is_deferred:
            self._tools[function["name"]] = _Tool(declared, function, "deferred" if is_deferred else "listed")

    def load(self, name: Any) -> str:
        """Let the model call a tool. Returns the text that tells it so."""
        if (tool := self._tools.get(str(name))) is None:
            return f"The tool {name!s:.80} is not available."
        if tool.state in ("listed", "loaded"):
            return f"You can call the tool {name}."
        tool.state = "loaded"
        shown = {key: value for key, value in tool.function.items() if value is not None and key != "strict"}
        return f"You can now call this tool: {json.dumps(shown, ensure_ascii=False)}"

    def remove(self, name: Any) -> None:
        if tool := self._tools.get(str(name)):
            tool.state = "removed"

    def names(self, prefix: str = "") -> list[str]:
        return [name for name in self._tools if name.startswith(prefix)]

    def declared(self, name: str) -> Json:
        return self._tools[name].declared

    def offered(self, choice: Any) -> list[Json]:
        """The tools in the shape of Chat Completions, for a `tool_choice` in that shape."""
        # Without the hosted search that would have found them, deferred tools could never be called.
        lacks_search = any(kind.startswith("tool_search") for kind in self.left_out)
        function = choice.get("function") if isinstance(choice, dict) else None
        chosen = str(function.get("name")) if isinstance(function, dict) else None
        tools: list[Json] = []
        for name, tool in self._tools.items():
            if tool.state == "listed" or (tool.state == "deferred" and (lacks_search or name == chosen)):
                tools.append({"type": "function", "function": tool.function})
            elif tool.state == "loaded":
                tools.append({"type": "function", "function": tool.function, "defer_loading": True})
        if self.left_out and ((choice == "required" and not tools) or (chosen and chosen not in self._tools)):
            name = chosen or self.left_out[0]
            raise InputError(f"tool_choice requires {name!r:.40}; expected a function that the client runs")
        return tools
