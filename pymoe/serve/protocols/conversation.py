"""What the three protocols of conversations share: the settings of reasoning and of the chat template."""

from functools import cached_property
from typing import Any, Literal

from pydantic import AliasChoices, Field

from pymoe.serve.answer import Json
from pymoe.serve.bodies import Body, GenerationBody, Unsupported, agreed
from pymoe.serve.protocols.toolbox import Toolbox

Verbosity = Literal["low", "medium", "high"]
#: Open models have no setting for it, so they are told in words.
_VERBOSITY = {"low": "Keep your answers short.", "high": "Give thorough, detailed answers."}
_BUDGET_NAMES = ("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget")


class Thinking(Body):
    """Anthropic's. With `between_tools`, its models do not reason either."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = None
    display: str | None = None


class Reasoning(Body):
    """OpenAI's."""

    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"
    experimental: Unsupported = None


class ConversationBody(GenerationBody):
    parallel_tool_calls: bool = True
    thinking: Thinking | None = None
    reasoning: Reasoning = Reasoning()
    enable_thinking: bool | None = None
    reasoning_effort: str | int | None = None
    reasoning_budget: int | None = Field(None, validation_alias=AliasChoices(*_BUDGET_NAMES))
    verbosity: Verbosity | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True
    add_special_tokens: Literal[False] = False
    skip_special_tokens: bool | None = None

    @cached_property
    def toolbox(self) -> Toolbox:
        """`options` fills it."""
        return Toolbox()

    def options(self) -> Json:
        thinks = self.thinking and self.thinking.type in ("enabled", "adaptive")
        budget = self.thinking and self.thinking.budget_tokens
        closed = {} if self.add_generation_prompt else {"add_generation_prompt": False}
        return (
            super().options()
            | self.named("parallel_tool_calls", "continue_final_message", "skip_special_tokens")
            | {
                "enable_thinking": agreed({"enable_thinking": self.enable_thinking, "thinking": thinks}),
                "reasoning_effort": agreed(self.efforts()),
                "reasoning_budget": agreed({"reasoning_budget": self.reasoning_budget, "thinking": budget}),
                "chat_template_kwargs": closed | self.chat_template_kwargs,
            }
        )

    def efforts(self) -> Json:
        """The reasoning effort, by each field that can give it."""
        return {"reasoning_effort": self.reasoning_effort, "reasoning.effort": self.reasoning.effort}

    def asking(self, messages: list[Any], tools: Any, choice: Any, verbosity: Verbosity | None = None) -> Json:
        """The options for a conversation, from its messages, tools and choice in the shape of Chat Completions."""
        if self.reasoning.context == "current_turn":
            messages = without_old_reasoning(messages, kept_turns=1)
        if advice := _VERBOSITY.get(agreed({"verbosity": self.verbosity, "text.verbosity": verbosity})):
            at = next((at for at, each in enumerate(messages) if _role(each) not in ("system", "developer")), None)
            messages = (
                messages if at is None else [*messages[:at], {"role": "system", "content": advice}, *messages[at:]]
            )
        return {"messages": messages, "tools": tools, "tool_choice": choice}


def without_old_reasoning(messages: list[Any], kept_turns: int) -> list[Any]:
    """Only the last `kept_turns` keep their reasoning. A turn is all that follows a message of the user's."""
    questions = [at for at, message in enumerate(messages) if _role(message) == "user"]
    start = questions[-kept_turns] if kept_turns <= len(questions) else 0
    return [
        message | {"reasoning": None, "reasoning_content": None}
        if at < start and isinstance(message, dict)
        else message
        for at, message in enumerate(messages)
    ]


def _role(message: Any) -> Any:
    return message.get("role") if isinstance(message, dict) else None
