"""Recording attention: caches, and the ops that read all of one or only the entries that an index picks."""

from typing import NamedTuple

import numpy as np

from pymoe.graph.functions import join
from pymoe.graph.options import Options, Reader
from pymoe.graph.values import Value
from pymoe.graph.window import Window
from pymoe.kernels._runtime import SPAN, Kind

EVERYTHING = Window()


def remember(keys: Value, values: Value | int, window: Window = EVERYTHING, reader: Reader = "attend") -> Value:
    """Put keys and values in the cache. A number says that the values are that much of the start of each key."""
    in_keys = isinstance(values, int)
    width, source = (values, keys) if isinstance(values, int) else (values.width, values)
    if source.head_count != keys.head_count or width > source.width:
        raise keys.mismatch("keys and values differ in their heads")
    options: Options = {
        "kv_heads": keys.head_count,
        "widths": (keys.width, width),
        "in_keys": in_keys,
        "window": window,
        "reader": reader,
    }
    return keys.graph.record(Kind.STORE, (keys, source), 1, 0, **options)


class Picks(NamedTuple):
    """The entries of an index that each token reads. One stands for `segment` positions."""

    entries: Value
    segment: int
    #: The segment that a token is in is read even once it is whole, and is never among the picked.
    with_own_segment: bool = False


def attend(
    queries: Value,
    cache: Value,
    scale: float,
    sinks: np.ndarray | None = None,
    picks: Picks | None = None,
    near: Value | None = None,
    both_ways: bool = False,
) -> Value:
    """Each query's weighted values. With `both_ways`, tokens that a step takes `together` also see the later of them.

    With `picks`, only the picked entries are read, and the positions since the index's last entry.
    `near` is a windowed cache of the same shape, read in the same softmax. Either needs caches that are for "gather".
    """
    graph, heads, stored = queries.graph, queries.head_count, cache.op.options
    kv_heads, (key_width, value_width) = stored["kv_heads"], stored["widths"]
    if heads % kv_heads or queries.width != key_width:
        raise queries.mismatch(f"{heads} query heads of {queries.width} meet {kv_heads} key heads of {key_width}")
    assert (stored["reader"] == "gather") == bool(picks or near) and value_width
    assert not near or {**near.op.options, "window": stored["window"]} == stored
    assert not picks or stored["window"].stride in (1, picks.segment)
    if scale <= 0:
        queries, scale = queries * scale, 1
    inputs = queries, None if sinks is None else graph.constant(sinks.reshape(heads, 1)), picks and picks.entries, near
    options: Options = {"scale": scale, "both_ways": both_ways}
    if picks:
        options["picks"], options["segment"] = picks.entries.width, picks.segment // stored["window"].stride
        options["own_segment"] = int(picks.with_own_segment)
    return graph.record(Kind.ATTEND, inputs, heads, value_width, after=cache.op, **options)


def attend_all(queries: Value, keys: Value, values: Value, scale: float = 0) -> Value:
    """An encoder's attention: every token sees its whole sequence. The scale is 1 / sqrt(head width) unless given."""
    return attend(queries, remember(keys, values, reader="encode"), scale or queries.width**-0.5, both_ways=True)


def rank(queries: Value, keys: Value, weights: Value | None, most: int, segment: int = 1) -> Picks:
    """The `most` keys that rate best, by the weighted sum of their positive products with the queries.

    Only the key at the end of each `segment` of positions counts.
    """
    if keys.size != queries.width:
        raise keys.mismatch(f"an index's queries of {queries.width} meet keys of {keys.size}")
    cache = remember(keys.heads(1), 0, Window(stride=segment), "rank")
    if weights and weights.size != queries.head_count:
        raise keys.mismatch(f"an index of {queries.head_count} heads has {weights.size} weights")
    inputs = queries, weights and weights.heads(queries.head_count)
    return Picks(keys.graph.record(Kind.RANK, inputs, 1, most, after=cache.op, raters=queries.head_count), segment)


def rank_blocks(queries: Value, keys: Value, most: int, block: int) -> list[Picks]:
    """For each query head, the `most` earlier blocks of positions whose best key has the largest product with it."""
    if keys.size != queries.width:
        raise keys.mismatch(f"an index's queries of {queries.width} meet keys of {keys.size}")
    if block < 1 or SPAN % block:
        raise keys.mismatch(f"an index's blocks of {block} positions do not divide a page of {SPAN}")
    graph, cache = keys.graph, remember(keys.heads(1), 0, reader="rank")
    # The op sums positive products only, and max(y, 0) - max(-y, 0) is y.
    both_ways, signs = join(queries, queries * -1.0), graph.constant(np.array([[1], [-1]]))
    options: Options = {"raters": 2, "segment": block, "own_segment": 1}
    raters = (both_ways.head(head).heads(2) for head in range(queries.head_count))
    return [
        Picks(graph.record(Kind.RANK, (pair, signs), 1, most, after=cache.op, **options), block, True)
        for pair in raters
    ]


def pool(x: Value, segment: int, gates: Value | None = None, bias: np.ndarray | None = None) -> Value:
    """At the end of each `segment` of positions, their mean; elsewhere zeros.

    With `gates`, each channel is weighted by a softmax of its gates plus `bias` [segment, size]. If `x` has two heads,
    the mean is over the first head of the segment before and the second head of this one.
    """
    assert x.head_count <= 2 and (gates is None) == (bias is None)
    if gates and bias is not None and (gates.size, bias.size) != (x.size, segment * x.size):
        raise x.mismatch(f"{x.size} values are pooled by {gates.size} gates")
    cache = remember(x, gates.heads(x.head_count) if gates else 0, Window(segment * x.head_count), "pool")
    inputs = (None if bias is None else x.graph.constant(bias.ravel()),)
    return x.graph.record(Kind.POOL, inputs, 1, x.width, after=cache.op, segment=segment)
