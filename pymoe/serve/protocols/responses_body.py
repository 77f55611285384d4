"""A request in OpenAI's Responses. The server stores none, so each request holds its whole conversation."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from pymoe.errors import InputError
from pymoe.serve.answer import Json
from pymoe.serve.bodies import Alternatives, Body, Unsupported, token_limit
from pymoe.serve.protocols.conversation import ConversationBody, Verbosity
from pymoe.serve.protocols.notes import note, readable

# A custom tool takes free text, which a model gives as a function's one argument.
_CUSTOM = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Text(Body):
    format: dict[str, Any] | None = None
    verbosity: Verbosity | None = None


class ResponsesBody(ConversationBody):
    input: str | list[dict[str, Any]] = Field([])
    instructions: str | None = None
    tools: list[dict[str, Any]] = Field([])
    tool_choice: Any = "auto"
    max_tokens: int | None = token_limit("max_output_tokens")
    text: Text = Text()
    include: list[str] = Field([])
    top_logprobs: Alternatives = 0
    truncation: Literal["disabled"] = "disabled"
    prompt: Unsupported = None
    context_management: Unsupported = None

    def options(self) -> Json:
        items: list[Json] = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        self._add(self.tools)
        messages, choice = self._conversation(items), _tool_choice(self.tool_choice)
        options = super().options() | self.asking(messages, self.toolbox.offered(choice), choice, self.text.verbosity)
        for update in (item for item in items if item.get("type") == "configuration_update"):
            for group, name, option in (
                ("reasoning", "effort", "reasoning_effort"),
                ("text", "format", "response_format"),
            ):
                if isinstance(update.get(group), dict) and update[group].get(name):
                    options[option] = update[group][name]
        wants_logprobs = bool(self.top_logprobs) or "message.output_text.logprobs" in self.include
        return options | {"logprobs": self.top_logprobs if wants_logprobs else None}

    def formats(self) -> Json:
        return super().formats() | {"text.format": self.text.format}

    def _conversation(self, items: list[Json]) -> list[Json]:
        """The items of one reply become one message. A picture is refused only in a question that comes last."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def reply(*free: str) -> Json:
            """The assistant's last message, or a new one if that already has any of the `free` fields."""
            if not messages or messages[-1]["role"] != "assistant" or any(messages[-1].get(name) for name in free):
                messages.append({"role": "assistant"})
            return messages[-1]

        def call(item: Json, name: str, arguments: Any) -> None:
            function = {"name": name, "arguments": arguments}
            reply().setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": function})

        def result(item: Json, content: Any) -> None:
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": readable(content)})

        def tell(text: str) -> None:
            messages.extend([{"role": "system", "content": text}] if text else [])

        has_begun = False
        for index, item in enumerate(items):
            has_begun |= bool(messages) and messages[-1]["role"] not in ("system", "developer")
            match item.get("type") or "message":
                case "message" if item.get("role") == "assistant":
                    reply("content")["content"] = readable(item.get("content"))
                case "message":
                    is_question = index == len(items) - 1 and not (messages and messages[-1]["role"] == "tool")
                    messages.append({"role": item.get("role"), "content": readable(item.get("content"), is_question)})
                case "reasoning":
                    thoughts = item.get("content") or item.get("summary") or ""
                    reply("reasoning_content", "content", "tool_calls")["reasoning_content"] = thoughts
                case "function_call":
                    call(item, _flat_name(item), item.get("arguments"))
                case "custom_tool_call":
                    call(item, _flat_name(item), {"input": item.get("input")})
                case "function_call_output" | "custom_tool_call_output":
                    result(item, item.get("output"))
                case "tool_search_call" if item.get("execution") == "client":
                    call(item, "tool_search", item.get("arguments"))
                case "tool_search_output" if item.get("execution") == "client":
                    result(item, self._load(item.get("tools")) or "No tools were found.")
                case "additional_tools" if not has_begun:
                    self._add(item.get("tools"))
                case "additional_tools" | "tool_search_output":
                    tell(self._load(item.get("tools")))
                case "configuration_update":
                    tell(self._update(item.get("tools") or {}))
                case "current_time_reminder":
                    tell(f"The time is now {item.get('current_time')}.")
                case "item_reference" | "compaction_trigger" as kind:
                    raise InputError(f"input[{index}] has the type {kind}; this server keeps no conversations")
                case kind:
                    tell(note(kind))
        return messages

    def _add(self, tools: Any, is_deferred: bool = False) -> list[str]:
        """Returns the names that the model knows them by."""
        names = []
        for tool in _flattened(tools):
            if _runs_on_client(tool):
                function = _function(tool)
                self.toolbox.add(tool, function, is_deferred or bool(tool.get("defer_loading")))
                names.append(function["name"])
            else:
                self.toolbox.left_out.append(tool["type"])
        return names

    def _load(self, tools: Any) -> str:
        return "\n".join(map(self.toolbox.load, self._add(tools, is_deferred=True)))

    def _update(self, change: Any) -> str:
        """Apply the `tools` of a `configuration_update`. Returns the text that tells the model of new ones."""
        groups: list[Any] = (
            [change.get(key) or [] for key in ("replace", "add", "remove")] if isinstance(change, dict) else [None]
        )
        if not all(isinstance(group, list) for group in groups):
            raise InputError(f"a configuration_update has the tools {change!r:.40}; expected add, remove or replace")
        replacing, added, removed = ([name for each in group for name in self._named(each)] for group in groups)
        for name in [*removed, *({*self.toolbox.names()} - {*replacing, *added} if "replace" in change else ())]:
            self.toolbox.remove(name)
        return "\n".join(map(self.toolbox.load, replacing + added))

    def _named(self, entry: Any) -> list[str]:
        """The names of the tools that an entry of an update defines, or refers to."""
        match entry:
            case {"definition": tool}:
                return self._add([tool], is_deferred=True)
            case {"reference": reference}:
                return self._named(reference)
            case {"type": "namespace", "name": str(namespace)}:
                return self.toolbox.names(f"{namespace}__")
        return [_function(tool)["name"] for tool in _flattened([entry])]


def _flattened(tools: Any) -> Iterator[Json]:
    for tool in tools if isinstance(tools, list) else [tools]:
        match tool:
            case {"type": "namespace", "name": str(namespace), "tools": list(inner)}:
                yield from (each | {"namespace": namespace} for each in _flattened(inner))
            case {"type": str()}:
                yield tool
            case _:
                raise InputError(f"a tool is {tool!r:.40}; expected an object with a type")


def _runs_on_client(tool: Json) -> bool:
    if isinstance(callers := tool.get("allowed_callers"), list) and "direct" not in callers:
        return False
    return tool["type"] in ("function", "custom") or (tool["type"], tool.get("execution")) == ("tool_search", "client")


def _flat_name(named: Json) -> str:
    if not isinstance(name := named.get("name"), str):
        raise InputError(f"a tool or call has the name {name!r:.40}; expected a string")
    return f"{named['namespace']}__{name}" if named.get("namespace") else name


def _function(tool: Json) -> Json:
    function = {key: tool.get(key) for key in ("description", "parameters", "strict")}
    if tool["type"] == "custom":
        grammar = tool["format"].get("definition") if isinstance(tool.get("format"), dict) else None
        description = f"{tool.get('description') or ''}" + (
            f"\nThe input follows this grammar:\n{grammar}" if grammar else ""
        )
        function |= {"parameters": _CUSTOM, "description": description}
    return {"name": _flat_name(tool) if tool["type"] in ("function", "custom") else tool["type"]} | function


def _tool_choice(choice: Any) -> Any:
    match choice:
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            functions = [{"function": _function(tool)} for tool in _flattened(tools) if _runs_on_client(tool)]
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": functions}}
        case {"type": str()}:
            return {"function": {"name": _function(choice)["name"]}}
    return choice
