"""Pools, indexes and gathered attention against float64, over enough pages for every way of sharing out the work."""

import numpy as np
import pytest
from reference import softmax
from test_attention import looked_up, runner_for

from pymoe.graph.attention import attend, pool, rank, remember
from pymoe.graph.values import Graph
from pymoe.graph.window import Window

HEADS, RATERS, WIDTH = 6, 50, 20
#: Tokens, positions in a run, picks, key heads, and the window beside the pooled cache if it is that which is read.
SHAPES = {"positions": (2300, 1, 300, 1, 0), "runs": (1100, 4, 70, 2, 0), "pooled": (1100, 4, 30, 1, 40)}


def picked(queries, keys, weights, most):
    """Also whether the last pick is clear of the next, so that rounding cannot change the choice."""
    ratings = weights @ np.maximum(queries @ keys.T, 0)
    order = np.argsort(-ratings, kind="stable")
    return order[:most], len(keys) <= most or ratings[order[most - 1]] - ratings[order[most]] > 0.02


@pytest.mark.parametrize("name", SHAPES)
def test_only_what_is_picked_is_read_and_decoding_gives_the_same_bits(isa, name):
    (tokens, run, most, groups, window), random, graph = SHAPES[name], np.random.default_rng(0), Graph()
    shapes = (HEADS, WIDTH), (groups, WIDTH), (groups, WIDTH), (RATERS, WIDTH), (1, WIDTH), (1, RATERS)
    q, k, v, raters, keys, weights = arrays = [random.standard_normal((tokens, *shape), np.float32) for shape in shapes]
    queries, *stored, index_queries, index_keys, index_weights = (looked_up(graph, array) for array in arrays)
    picks = rank(index_queries, index_keys, index_weights, most, run)
    near = remember(stored[1], WIDTH, Window(window), "gather") if window else None
    cache = remember(stored[0], WIDTH if window else stored[1], Window(stride=run if window else 1), "gather")
    answers = attend(queries, cache, WIDTH**-0.5, picks=picks, near=near)
    runner, context = runner_for(answers, ("i16", "i16"), 1)
    whole, compared = runner.evaluate(context, range(tokens), tokens), 0

    for t in range(0, tokens, 7):
        runs, is_clear = picked(raters[t].astype(float), keys[run - 1 : t + 1 : run, 0], weights[t, 0], most)
        if window:
            seen = values = np.concatenate([k[runs * run + run - 1], v[max(t + 1 - window, 0) : t + 1]])
        else:
            positions = np.append(runs[:, None] * run + np.arange(run), np.arange((t + 1) // run * run, t + 1))
            seen, values = k[positions], v[positions]
        owners = np.arange(HEADS) // (HEADS // groups)
        odds = softmax(np.einsum("hd,phd->hp", q[t].astype(float), seen[:, owners]) * WIDTH**-0.5)
        error = np.abs(np.einsum("hp,phd->hd", odds, values[:, owners]).ravel() - whole[t]).max()
        assert error < 0.003 or not is_clear
        compared += is_clear
    assert compared > tokens / 7 * 0.6

    runner, context = runner_for(answers, ("i16", "i16"), 3)
    for end in (1, 3, 4, 255, 257, 301, 1023, 1024, 1025, 1028, tokens - 3, tokens - 1, tokens):
        assert np.array_equal(runner.evaluate(context, range(len(context), end))[0], whole[end - 1])


@pytest.mark.parametrize(("run", "heads", "is_gated"), [(4, 2, True), (128, 1, True), (3, 1, False)])
def test_pools(isa, run, heads, is_gated):
    random, graph, tokens = np.random.default_rng(0), Graph(), 530
    x, gates = random.standard_normal((2, tokens, heads, WIDTH), np.float32)
    bias = random.standard_normal((run, heads, WIDTH))
    pooled = pool(looked_up(graph, x), run, *((looked_up(graph, gates), bias) if is_gated else ()))
    runner, context = runner_for(pooled, ("q8_0", "q8_0"), 2)
    found, wanted = runner.evaluate(context, range(tokens), tokens), np.zeros((tokens, WIDTH))
    for last in range(run - 1, tokens, run):
        members = np.arange(max(last + 1 - heads * run, 0), last + 1)
        head = np.where(members > last - run, heads - 1, 0)
        odds = softmax((gates[members, head] + bias[members % run, head]).T * is_gated)
        wanted[last] = (odds * x[members, head].T).sum(1)
    assert np.abs(found - wanted).max() < 0.003
