"""Jinja as chat templates expect it. They come with downloaded files, so their time and output are limited."""

import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from pymoe.errors import InputError, ModelError

#: Of the thread's processor time. Some templates look at every pair of messages, so each pair adds a little.
MAX_SECONDS, PAIR_SECONDS = 5.0, 2e-5
_LONGEST = 600
MAX_LENGTH = 1 << 25  # characters: several times the text of a million tokens
_MAX_INTEGER_BITS = 1 << 12
# These take a width or a count, and would allocate that much before their result could be measured.
_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "batch", "slice"}
_MAX_PADDING = 1 << 12
_WIDE_FIELD = re.compile(r"[%:][-+ #<>^=.]{0,3}\d{5}")


class _Allowance:
    """The processor's clock is slow to read, and cannot have run out before the wall's."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._end, self._look_at = seconds, time.thread_time() + seconds, time.monotonic() + seconds

    def is_spent(self) -> bool:
        if time.monotonic() < self._look_at:
            return False
        left = self._end - time.thread_time()
        self._look_at = time.monotonic() + left
        return left <= 0


_allowance: ContextVar[_Allowance] = ContextVar("allowance")
_variables: ContextVar[Mapping[str, Any]] = ContextVar("variables")


class Rejection(InputError):
    """The template does not accept this conversation."""


def compile_template(source: str) -> Template:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters.update(tojson=_to_json, from_json=json.loads, _each=_each, _bounded=_bounded, _width=_width)
    environment.globals["raise_exception"] = _reject
    del environment.globals["lipsum"]
    try:
        tree = _Guards().visit(environment.parse(source))
        return environment.from_string(tree.set_environment(environment))
    except TemplateSyntaxError as error:
        raise ModelError(f"the chat template is malformed at line {error.lineno}: {error.message}") from None
    except (RecursionError, SyntaxError):
        raise ModelError("the chat template is malformed: it nests too deeply or misplaces a statement") from None


def render_template(template: Template, variables: Mapping[str, Any]) -> str:
    _allowance.set(_Allowance(min(MAX_SECONDS + PAIR_SECONDS * len(variables.get("messages", ())) ** 2, _LONGEST)))
    earlier = _variables.set(variables)
    try:
        return template.render(variables)
    except InputError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise Rejection(f"the chat template failed on this conversation: {_one_line(error)}") from error
    finally:
        _variables.reset(earlier)


def _check(length: int = 0) -> None:
    if length > MAX_LENGTH:
        raise InputError(f"the chat template made a text or list of {length} items; expected at most {MAX_LENGTH}")
    if (allowance := _allowance.get()).is_spent():
        raise InputError(f"the chat template did not finish in {round(allowance.seconds, 2):g} seconds")


# Taking the context keeps Jinja from running these filters while it compiles.
@pass_context
def _bounded(_: Context, value: Any) -> Any:
    _check(len(value) if isinstance(value, (str, list, tuple)) else 0)
    return value


@pass_context
def _each(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check()
        yield item


@pass_context
def _width(_: Context, value: Any) -> Any:
    if isinstance(value, int) and value > _MAX_PADDING:
        raise InputError(f"the chat template asked for a width of {value}; expected at most {_MAX_PADDING}")
    return value


def _join(pieces: Iterable[str]) -> str:
    kept, length = [], 0
    for piece in pieces:
        kept.append(piece)
        length += len(piece)
        _check(length)
    return "".join(kept)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})
    concat = staticmethod(_join)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """A template may collect things in lists of its own."""
        is_own = isinstance(obj, list) and not any(obj is given for given in _variables.get().values())
        return (is_own and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            too_large = isinstance(left, str) and _WIDE_FIELD.search(left) is not None
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            too_large = bits > _MAX_INTEGER_BITS
        else:
            sizes = [len(side) if isinstance(side, Sized) else side for side in (left, right)]
            too_large = any(isinstance(side, Sized) for side in (left, right)) and sizes[0] * sizes[1] > MAX_LENGTH
        if too_large:
            raise InputError(f"the chat template used {operator} to make a value that is too large")
        return super().call_binop(context, operator, left, right)


class _Guards(NodeTransformer):
    """Puts a check on each turn of a loop, and on each value that may have grown."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_each")
        if isinstance(node, (nodes.Filter, nodes.Call)):
            name = node.name if isinstance(node, nodes.Filter) else getattr(node.node, "attr", None)
            if name in _PADDING:
                node.args = [_filtered(argument, "_width") for argument in node.args]
                for keyword in node.kwargs:
                    keyword.value = _filtered(keyword.value, "_width")
        if isinstance(node, nodes.CallBlock):  # Jinja needs the bare call here
            node.call = node.call.node  # type: ignore[assignment]
        if isinstance(node, (nodes.Add, nodes.Concat, nodes.Call, nodes.Filter)):
            return _filtered(node, "_bounded")
        return node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only emits its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which would change the prompt."""
    value = list(value) if isinstance(value, Iterator) else value  # as `map` and `select` give
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _reject(message: object = "") -> NoReturn:
    raise Rejection(f"the chat template rejects this conversation: {_one_line(message)}")


def _one_line(message: object) -> str:
    return " ".join(str(message).split())[:500] or type(message).__name__
