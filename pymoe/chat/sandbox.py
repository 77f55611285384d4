"""Jinja as chat templates expect it. They come with downloaded files, so their time and memory are limited."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from functools import wraps
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Cycler, Namespace
from jinja2.visitor import NodeTransformer

from pymoe.chat.allowance import ITEM, Allowance
from pymoe.chat.costs import FREE, MODULO_TESTS, cost, text_length
from pymoe.errors import InputError, ModelError

#: Of the thread's processor time. Some templates look at every pair of messages, so each pair adds a little.
MAX_SECONDS, PAIR_SECONDS = 5.0, 2e-5
_LONGEST = 600
#: Characters, and nodes of the syntax tree. Compiling takes up to 7 KB a node.
MAX_SOURCE, MAX_NODES = 1 << 18, 1 << 14
_MAX_ARGUMENTS = 256

_allowance: ContextVar[Allowance] = ContextVar("allowance")


class Rejection(InputError):
    """The template does not accept this conversation."""


def compile_template(source: str) -> Template:
    if len(source) > MAX_SOURCE:
        raise ModelError(f"the chat template has {len(source)} characters; expected at most {MAX_SOURCE}")
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    filters = environment.filters | {"tojson": _to_json, "from_json": json.loads}
    environment.filters = {name: _metered(name, function) for name, function in filters.items()}
    environment.filters |= {guard.__name__: guard for guard in (_kept, _each, _few, _written, _concatenated)}
    environment.tests |= {name: _metered(name, environment.tests[name]) for name in (*MODULO_TESTS, "lower", "upper")}
    environment.globals["raise_exception"] = _reject
    del environment.globals["lipsum"]
    try:
        tree = environment.parse(source)
        if (count := sum(1 for _ in tree.find_all(nodes.Node))) > MAX_NODES:
            raise ModelError(f"the chat template has {count} statements and expressions; expected at most {MAX_NODES}")
        return environment.from_string(_Guards().visit(tree).set_environment(environment))
    except TemplateSyntaxError as error:
        raise ModelError(f"the chat template is malformed at line {error.lineno}: {error.message}") from None
    except (RecursionError, SyntaxError, MemoryError, ValueError):
        raise ModelError("the chat template is malformed: it nests too deeply or misplaces a statement") from None


def render_template(template: Template, variables: Mapping[str, Any]) -> str:
    seconds = min(MAX_SECONDS + PAIR_SECONDS * len(variables.get("messages", ())) ** 2, _LONGEST)
    earlier = _allowance.set(Allowance(seconds, variables.values()))
    try:
        return template.render(variables)
    except InputError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise Rejection(f"the chat template failed on this conversation: {_one_line(error)}") from error
    finally:
        _allowance.reset(earlier)


def _afford(name: str, arguments: Iterable[Any], keywords: Mapping[str, Any]) -> None:
    """Raise if an operation could make too much of these arguments."""
    if name not in FREE:
        allowance, given = _allowance.get(), list(arguments)
        escapes = any(hasattr(type(argument), "__html__") for argument in given)  # text marked `safe` escapes others
        allowance.check(cost(name, given, keywords, allowance.length) * (6 if escapes else 1))


def _metered(name: str, function: Any) -> Callable[..., Any]:
    """A filter or test that runs only if it can be afforded, whether it is called by name or through `map`."""
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes these its context or environment first

    @wraps(function)
    def metered(*arguments: Any, **keywords: Any) -> Any:
        allowance = _allowance.get()  # fails while Jinja compiles, which keeps it from folding constants
        if name not in FREE:
            arguments = tuple(_listed(each) if isinstance(each, Iterator) else each for each in arguments)
            _afford(name, arguments[first:], keywords)
        result = function(*arguments, **keywords)
        return iter(_listed(result)) if isinstance(result, Iterator) else allowance.kept(result)

    return metered


def _listed(items: Iterable[Any]) -> list[Any]:
    allowance, kept, length = _allowance.get(), [], 0
    for item in items:
        length += ITEM + allowance.length(item)
        allowance.check(length)
        kept.append(item)
    return allowance.kept(kept)


def _join(pieces: Iterable[str]) -> str:
    allowance, kept, length = _allowance.get(), [], 0
    for piece in pieces:
        kept.append(piece)
        length += len(piece)
        allowance.check(length)
    return allowance.kept("".join(kept))


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    allowance = _allowance.get()
    allowance.check(text_length(value, allowance.length))
    return allowance.kept(str(value))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)
    concat = staticmethod(_join)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """A template may collect things in lists of its own."""
        return (isinstance(obj, list) and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if not isinstance(argument, (str, int)):
            _text(argument)  # as the message about a missing key does
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if type(left) is str is type(right) and operator == "+":  # most of a template's work
            _allowance.get().check(len(left) + len(right))
        else:
            _afford(operator, (left, right), {})
        return _allowance.get().kept(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        allowance, method = _allowance.get(), getattr(function, "__wrapped__", function)
        owner, name = getattr(method, "__self__", None), getattr(method, "__name__", "")
        named = {key: value for key, value in keywords.items() if key not in ("_loop_vars", "_block_vars")}  # Jinja's
        if isinstance(function, LoopContext):  # a recursive loop
            arguments, keywords = tuple(_each(context, items) for items in (*arguments, *named.values())), {}
        elif function is Namespace or function is Cycler:
            arguments = tuple(_few(context, each) for each in arguments) if function is Namespace else arguments
            allowance.spend(8 * (len(named) + len(arguments)) + (ITEM * _MAX_ARGUMENTS if arguments else 0))
        elif isinstance(owner, list) and name in ("append", "pop"):
            allowance.change(owner, *(arguments if name == "append" else ()))
        elif isinstance(owner, (str, bytes)) and name == "join" and arguments:
            arguments = (_listed(arguments[0]), *arguments[1:])
            _afford(name, (arguments[0], owner), {})
        elif not isinstance(function, Macro) and function not in (_reject, self.globals["range"]):
            _afford(name, (owner if isinstance(owner, (Sized, int)) else "", *arguments), named)
        return allowance.kept(super().call(context, function, *arguments, **keywords))


# `_Guards` puts these filters into a template. Taking the context keeps Jinja from running them while it compiles.
@pass_context
def _kept(_: Context, value: Any) -> Any:
    return _allowance.get().kept(value)


@pass_context
def _each(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    allowance = _allowance.get()
    for item in allowance.kept(list(items)) if isinstance(items, (list, range)) else _listed(items):
        allowance.check()
        yield item


@pass_context
def _few(_: Context, items: Any) -> Any:
    items = items if isinstance(items, Sized) else _listed(items)
    if len(items) > _MAX_ARGUMENTS:
        raise InputError(f"the chat template passes {len(items)} arguments; expected at most {_MAX_ARGUMENTS}")
    return items


@pass_context
def _written(_: Context, value: Any) -> str:
    _allowance.get().spend(8)  # its place in a macro's buffer
    return _text(value)


@pass_context
def _concatenated(_: Context, *values: Any) -> str:
    return _join(map(_text, values))


class _Guards(NodeTransformer):
    """Meters what Jinja computes without asking its environment: loops, output, `~`, slices and literals."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        match node:
            case nodes.For():
                node.iter = _filtered(_each, node.iter)
            case nodes.Output():
                node.nodes = [_filtered(_written, part) for part in node.nodes]
            case nodes.Call() | nodes.Filter() | nodes.Test():
                node.dyn_args = node.dyn_args and _filtered(_few, node.dyn_args)
                node.dyn_kwargs = node.dyn_kwargs and _filtered(_few, node.dyn_kwargs)
            case nodes.Concat():
                return _filtered(_concatenated, *node.nodes)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()):
                return _filtered(_kept, node)
            case nodes.Name(name="varargs" | "kwargs", ctx="load"):
                return _filtered(_kept, node)
        return node


def _filtered(guard: Callable[..., Any], node: nodes.Node, *more: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, guard.__name__, list(more), [], None, None, lineno=node.lineno)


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
    value = _listed(value) if isinstance(value, Iterator) else value  # as `map` and `select` give
    _afford("json options", (indent, separators), {})
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return _join(encoder.iterencode(value))


def _reject(message: object = "") -> NoReturn:
    raise Rejection(f"the chat template rejects this conversation: {_one_line(_text(message))}")


def _one_line(message: object) -> str:
    return " ".join(str(message)[:2000].split())[:500] or type(message).__name__
