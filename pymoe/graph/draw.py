"""One layer of a graph in Graphviz's DOT language."""

from collections import defaultdict
from collections.abc import Iterator

from pymoe.graph.matrix import Matrix
from pymoe.graph.values import WIDE_KINDS, Graph, Op, Value
from pymoe.kernels._runtime import Kind

_ROUTED, _WIDE, _ROW = "#ffe0c2", "#d9e6fa", "#f4f5f7"
_VERBS = {Kind.STORE: "cache keys and values", Kind.ANGLES: "rotation angles", Kind.QUANTIZE: "round to int8"}


def draw_layer(graph: Graph, layer: int, k: int, title: str) -> str:
    """Ops are boxes that name their weights and the values that can be tapped. Edges have shapes, for T tokens."""
    names = defaultdict(list)
    for name, value in graph.names.items():
        names[value.op].append(name)
    inside = [op for op in graph.ops if op.layer == layer and op.kind != Kind.CONSTANT]
    outside = [
        source for op in inside for source in op.sources if source.layer != layer and source.kind != Kind.CONSTANT
    ]
    node = {op: f"op{number}" for number, op in enumerate(dict.fromkeys(outside + inside))}

    lines = [
        f'graph [label={_quoted(title)}, labelloc=t, fontname="Helvetica", fontsize=16, ranksep=0.22, nodesep=0.3]',
        'node [shape=box, style="rounded,filled", color="#8893a4", fontname="Helvetica", fontsize=11, height=0.3]',
        'edge [color="#5d6879", fontcolor="#5d6879", fontname="Helvetica", fontsize=9, arrowsize=0.6]',
    ]
    for op, name in node.items():
        if op.layer != layer:
            lines.append(f'{name} [label={_quoted(*names[op] or [_verb(op)])}, style="rounded,dashed"]')
            continue
        colour = _ROUTED if op.routing or op.kind == Kind.ROUTE else _WIDE if op.kind in WIDE_KINDS else _ROW
        label = _quoted(*_describe(op, k), *(f"→ {tap}" for tap in names[op]))
        lines.append(f'{name} [label={label}, fillcolor="{colour}"]')
        edges = [(value.op, _shape(value, k)) for value in op.inputs if value and value.op in node]
        for source, shape in dict.fromkeys(edges):
            lines.append(f"{node[source]} -> {name} [label={_quoted(f' {shape}')}]")
        if op.after:
            lines.append(f"{node[op.after]} -> {name} [style=dashed]")
    return "digraph layer {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _verb(op: Op) -> str:
    return op.options.get("function") or _VERBS.get(op.kind, op.kind.name.lower())


def _describe(op: Op, k: int) -> Iterator[str]:
    options = op.options
    if op.kind == Kind.ROUTE:
        yield f"route: k = {k} of {op.width} experts"
        groups = f", in {options['groups_used']} of {options['groups']} groups" * (options["groups"] > 1)
        yield options["scoring"] + ", renormalised" * options["renormalize"] + groups
    elif op.kind in (Kind.GLU, Kind.DOWN):
        verb = options["activation"] if op.kind == Kind.GLU else "down and sum"
        weighted = ", weighted" * (op.kind == (Kind.GLU if options["weights_input"] else Kind.DOWN))
        yield f"{verb}: {k} expert{'s' * (k != 1)} per token{weighted}" if op.routing else verb
    elif op.kind == Kind.STORE and (window := options["window"]).size:
        yield f"{_verb(op)}, {'in chunks of' if window.chunked else 'the last'} {window.size}"
    else:
        yield _verb(op)
    yield from map(_weights, op.matrices)


def _weights(matrix: Matrix) -> str:
    shape = [matrix.count] * (matrix.count > 1) + [matrix.rows, matrix.columns]
    return f"{matrix.name}  {shape}  {matrix.format.name}"


def _shape(value: Value, k: int) -> str:
    if value.op.holds == "routing":
        return f"[T, {k}] ids, weights"
    rows = [k] if value.op.kind == Kind.GLU and value.op.routing else [value.head_count] * (value.head_count > 1)
    return f"[{', '.join(map(str, ['T', *rows, value.width]))}]" + " int8" * (value.op.holds == "blocks")


def _quoted(*lines: str) -> str:
    """Graphviz reads backslash escapes and character entities in a label, and passes control characters on."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    printable = ("".join(char if char.isprintable() else " " for char in line) for line in lines)
    return '"' + "\\n".join(line.translate(escapes) for line in printable) + '"'
