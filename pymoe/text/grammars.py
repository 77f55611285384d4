"""Holding a reply to a JSON schema or to a tool call, token by token, with llguidance."""

from collections.abc import Callable, Mapping
from functools import cached_property, reduce
from typing import Any

import numpy as np

from pymoe.errors import InputError, ModelError, PymoeError
from pymoe.text import reply_syntax
from pymoe.text.lark import Lark
from pymoe.text.replies.values import Tools, tool_schemas
from pymoe.text.template import ChatTemplate, Prompt
from pymoe.text.tokenizer import Tokenizer


class Grammar:
    """The state of one reply. Once it is complete, the tokens that end generation are allowed."""

    def __init__(self, matchers: list[Any], vocabulary_size: int) -> None:
        self._matchers = matchers
        self._size = vocabulary_size
        self._check()

    def __or__(self, other: "Grammar") -> "Grammar":
        """Either. They run side by side: one lexer could not tell them apart where they begin alike."""
        return Grammar(self._matchers + other._matchers, self._size)

    def allowed(self) -> np.ndarray:
        """Which tokens may come next: bool [vocab], for `Sampler.sample`."""
        bits = reduce(np.bitwise_or, (np.frombuffer(m.compute_bitmask(), np.uint8) for m in self._matchers))
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def accept(self, token: int) -> None:
        """Moves past a token that was allowed."""
        # A matcher that has stopped allows only the end, so it drops out if another goes on.
        going = [matcher for matcher in self._matchers if not matcher.is_stopped() and matcher.consume_token(token)]
        self._matchers = going or [matcher for matcher in self._matchers if not matcher.is_error()] or self._matchers
        self._check()

    def _check(self) -> None:
        for matcher in self._matchers:
            if matcher.is_error():
                raise InputError(f"the schema cannot be enforced: {_reason(matcher.get_error())}")


class Grammars:
    """Makes grammars for one model. Keep it: the first grammar indexes the whole vocabulary."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def json(
        self, schema: Any = None, prompt: Prompt | None = None, tools: Tools | None = None, parallel: bool = False
    ) -> Grammar:
        """JSON that fits `schema`, or any JSON object.

        In reply to a chat `prompt`, reasoning may come first, and calls of `tools` may take the JSON's place.
        """
        schema = {"type": "object"} if schema is None else schema
        if not isinstance(schema, (Mapping, bool)):
            raise InputError(f"the JSON schema is of type {type(schema).__name__}; expected an object")
        if prompt is None:
            return self._grammar(lambda g: g.json(schema, indented=True))
        format = self._template.format(tools)
        answer = self._grammar(
            lambda g: f"{self._reasoning(g, prompt, tools)} {reply_syntax.json_answer(g, format, schema)}"
        )
        return answer | self.tool_call(prompt, tools, parallel=parallel) if tools and format != "plain" else answer

    def tool_call(self, prompt: Prompt, tools: Tools, name: str | None = None, parallel: bool = False) -> Grammar:
        """A call of the tool `name`, or of any tool, in the template's format. `parallel` allows further calls."""
        schemas = tool_schemas(tools)
        if not schemas:
            raise InputError("a tool call is required, but no tools were offered")
        if name is not None:
            if not isinstance(name, str) or name not in schemas:
                raise InputError(f"the required tool is {name!r:.80}; expected one of {', '.join(schemas)}")
            schemas = {name: schemas[name]}
        format, source = self._template.format(tools), self._template.source(tools)

        def start(g: Lark) -> str:
            return (
                f"{self._reasoning(g, prompt, tools)} {reply_syntax.tool_calls(g, format, source, schemas, parallel)}"
            )

        return self._grammar(start)

    def _reasoning(self, g: Lark, prompt: Prompt, tools: Tools | None = None) -> str:
        return reply_syntax.reasoning(g, self._template.format(tools), self._template.source(tools), prompt.text)

    def _grammar(self, start: Callable[[Lark], str]) -> Grammar:
        tokenizer = self._template.tokenizer
        lark = Lark(tokenizer)
        try:
            source = lark.source(start(lark))
            source.encode()
        except InputError:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the schema is malformed: {error}") from None
        return Grammar([_llguidance().LLMatcher(self._vocabulary, source, log_level=0)], len(tokenizer))

    @cached_property
    def _vocabulary(self) -> Any:
        tokenizer, library = self._template.tokenizer, _llguidance()
        if not tokenizer.stop_ids:
            raise ModelError("the vocabulary has no token that ends generation, which a grammar needs")
        wrapper = library.TokenizerWrapper(_Vocabulary(tokenizer))
        return library.LLTokenizer(wrapper, eos_token=sorted(tokenizer.stop_ids))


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


def _llguidance() -> Any:
    try:
        import llguidance
    except ImportError:
        raise PymoeError("JSON schemas and required tool calls need: pip install 'pymoe-runtime[serve]'") from None
    return llguidance


def _reason(message: str) -> str:
    """llguidance's message without its position in, and quotation of, a grammar that the user never saw."""
    line = message.strip().partition("\n")[0]
    return (line.partition("): ")[2] if line.startswith("at ") else line)[:300]
