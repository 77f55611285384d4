"""Compiling JSON schemas, regular expressions, grammars and tools into constraints, with llguidance."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from pymoe.chat.constraints import Constraint, Grammar, OnceOpened
from pymoe.chat.lark import Lark
from pymoe.chat.parameters import OfferedTools, Parameters
from pymoe.chat.schemas import Schema, check_depth, skeleton, within_reach
from pymoe.chat.template import Prompt
from pymoe.chat.values import Tools
from pymoe.errors import InputError, ModelError
from pymoe.text.tokenizer import Tokenizer


class Shape(NamedTuple):
    """What an answer is held to. Its kind is "schema", "regex" or "grammar"."""

    kind: str
    given: Any

    def expression(self, g: Lark) -> str:
        kind, given = self
        if not isinstance(given, (Mapping, bool) if kind == "schema" else str):
            what, expected = ("JSON schema", "an object") if kind == "schema" else (kind, "a string")
            raise InputError(f"the {what} is of type {type(given).__name__}; expected {expected}")
        if isinstance(given, str):
            return g.regex(given) if kind == "regex" else g.nested(given)
        check_depth(given)
        return g.json(within_reach({"allOf": [given]} if isinstance(given, bool) else given), indented=True)


class Grammars:
    """Makes grammars for one model. Keep it: the first grammar indexes the whole vocabulary."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def json(
        self, schema: Any, prompt: Prompt | None = None, tools: Tools | None = None, parallel: bool = False
    ) -> Grammar:
        return self.answer(Shape("schema", schema), prompt, tools, parallel)

    def answer(
        self, shape: Shape, prompt: Prompt | None = None, tools: Tools | None = None, parallel: bool = False
    ) -> Grammar:
        """Text of that shape.

        In reply to a chat `prompt`, reasoning may come first, and calls of `tools` may take the text's place.
        """
        if prompt is None or prompt.begun is not None:
            grammar = self._grammar(shape.expression, shape.kind)
            if continued := grammar.after(prompt.begun.encode(errors="replace") if prompt and prompt.begun else b""):
                return continued
            raise InputError(f"the message to be continued is not the start of text that fits the {shape.kind}")
        format = prompt.format
        answer = self._grammar(
            lambda g: f"{format.reasoning(g, prompt.text)} {format.answer(g, shape.expression(g))}", shape.kind
        )
        return answer | self.required_call(prompt, tools, parallel) if tools and format.has_calls else answer

    def required_call(self, prompt: Prompt, tools: Tools | None, parallel: bool = False) -> Grammar:
        """A call of any of the tools, in the template's format. `parallel` allows further calls."""
        format = prompt.format
        if not tools:
            raise InputError("a tool call is required, but no tools were offered")
        if not format.has_calls:
            raise InputError("a tool call cannot be required: the model's chat template has no known format for calls")

        def start(g: Lark, some: Mapping[str, Parameters]) -> str:
            return f"{format.reasoning(g, prompt.text)} {format.calls(g, some, parallel)}"

        return self._of_tools(start, OfferedTools(tools), is_required=True)

    def optional_calls(self, prompt: Prompt, tools: Tools | None, parallel: bool = False) -> Constraint:
        """Any text, in which calls are well formed. Nobody asked for a grammar, so none is refused."""
        format, offered = prompt.format, OfferedTools(tools)
        if offered and format.has_calls:
            with suppress(InputError, ModelError):
                calls = self._of_tools(lambda g, some: format.calls(g, some, parallel), offered, is_required=False)
                return OnceOpened(calls, format.openings(offered), prompt, self._tokenizer)
        return Constraint()

    def _of_tools(
        self, start: Callable[[Lark, Mapping[str, Parameters]], str], tools: OfferedTools, is_required: bool
    ) -> Grammar:
        """What cannot be enforced of a schema is left out, unless its tool is strict and a call is required."""
        strict = {name for name, tool in tools.items() if tool.is_strict and is_required}

        def compiled(some: Mapping[str, Schema]) -> Grammar:
            for schema in some.values():
                check_depth(schema)
            return self._grammar(
                lambda g: start(
                    g, {name: Parameters(within_reach(each), name in strict) for name, each in some.items()}
                )
            )

        schemas = {name: tool.schema for name, tool in tools.items()}
        for name in strict:  # llguidance names the keyword that it cannot enforce
            self.json({**schemas[name], "type": "object"})
        with suppress(InputError):
            return compiled(schemas)
        for name in schemas.keys() - strict:
            try:
                compiled({name: schemas[name]})
            except InputError:
                schemas[name] = skeleton(schemas[name])
        return compiled(schemas)

    def _grammar(self, start: Callable[[Lark], str], kind: str = "schema") -> Grammar:
        from llguidance import LLMatcher

        lark = Lark(self._tokenizer)
        try:
            source = lark.source(start(lark))
            source.encode()
        except InputError:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the {kind} is malformed: {error}") from None
        vocabulary, byte_tokens = self._vocabulary
        return Grammar([LLMatcher(vocabulary, source, log_level=0)], len(self._tokenizer), byte_tokens, kind)

    @cached_property
    def _vocabulary(self) -> tuple[Any, dict[int, int]]:
        """llguidance's index, and the token for each single byte."""
        from llguidance import LLTokenizer, TokenizerWrapper

        if not self._tokenizer.stop_ids:
            raise ModelError("the vocabulary has no token that ends generation, which a grammar needs")
        vocabulary = _Vocabulary(self._tokenizer)
        index = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=sorted(self._tokenizer.stop_ids))
        return index, {text[0]: token for token, text in enumerate(vocabulary.tokens) if len(text) == 1}


class _Vocabulary:
    """A tokenizer as llguidance wants it. No text matches the tokens that it is told are special."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.bos_token_id = tokenizer.bos_id
        self.eos_token_id = min(tokenizer.stop_ids)
        self.tokens = [tokenizer.token_bytes(token, special=False) for token in range(len(tokenizer))]
        self.special_token_ids = sorted({i for i, text in enumerate(self.tokens) if not text} | tokenizer.stop_ids)
        for token in self.special_token_ids:
            self.tokens[token] = b"<[%d]>" % token

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode(), add_special=False, parse_special=False)
