"""Attention over several pages of the cache, against float64."""

import itertools

import numpy as np
import pytest
import reference
from gguf import GGMLQuantizationType as Type
from gguf import quants

from pymoe.engine.layout import CACHE_TYPES, CacheLayout
from pymoe.engine.runner import Runner
from pymoe.engine.store import Store
from pymoe.engine.threads import workers
from pymoe.files.formats import format_named
from pymoe.graph.attention import attend, remember
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Graph
from pymoe.graph.window import Window
from pymoe.kernels._runtime import Kind
from pymoe.schedules.schedule import Schedule

TOKENS = 800
# heads, key heads, key width, value width
SHAPES = {
    "full": ((4, 2, 64, 48), Window()),
    "sliding": ((3, 1, 35, 17), Window(300)),
    "narrow window": ((2, 2, 16, 16), Window(3)),
    "chunks": ((12, 1, 24, 8), Window(333, chunked=True)),
    "sinks": ((4, 2, 32, 32), Window(257)),
    "values in keys": ((3, 1, 72, 41), Window()),
}
TYPES = [(name, name) for name in CACHE_TYPES] + [("i16", "q8_0")]


def as_stored(x, type):
    if type != "q8_0":
        return x.astype(np.float16).astype(np.float64) if type == "f16" else x
    padded = np.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % 32)]).astype(np.float32)
    return quants.dequantize(quants.quantize(padded, Type.Q8_0), Type.Q8_0)[..., : x.shape[2]].astype(np.float64)


@pytest.fixture(scope="module", params=itertools.product(SHAPES, TYPES), ids=lambda p: "-".join([p[0], *p[1]]))
def case(request):
    """As in trained models, a few channels of the keys are far larger than the rest, and so are a few positions."""
    name, types = request.param
    (heads, groups, key_width, value_width), window = SHAPES[name]
    random, in_keys = np.random.default_rng(0), name == "values in keys"
    shapes = (heads, key_width), (groups, key_width), (groups, value_width)
    q, k, v = (random.standard_normal((TOKENS, *shape), np.float32) for shape in shapes)
    k[..., -2:] = 4 * k[..., -2:] + 20
    q[..., -2:] /= 2
    k[::97, :, :-2] *= 4
    v[::101] /= 1000
    sinks = random.standard_normal(heads) + 3 if name == "sinks" else None

    graph = Graph()

    cache = remember(looked_up(graph, k), value_width if in_keys else looked_up(graph, v), window)
    answers = attend(looked_up(graph, q), cache, key_width**-0.5, sinks)
    keys = as_stored(k, "f16" if in_keys and types[0] == "i16" else types[0])
    values = keys[..., :value_width] if in_keys else as_stored(v, types[1])
    mask = {"chunk" if window.chunked else "window": window.size}
    return answers, types, reference.attend(q.astype(np.float64), keys, values, sinks=sinks, **mask).reshape(TOKENS, -1)


def looked_up(graph, array):
    """Token t gives row t."""
    table = Matrix("table", format_named("F32"), array.reshape(1, len(array), -1).view(np.uint8))
    return graph.record(Kind.EMBED, (), 1, table.columns, matrices=(table,), boundary=0, by_position=False).heads(
        array.shape[1]
    )


def runner_for(answers, types, threads):
    runner = Runner(answers.named("output_norm"), CacheLayout(answers.graph, *types), Store(workers(threads)))
    runner.check_ids = lambda ids: None  # there are more rows than outputs
    return runner, runner.context(Schedule([0]))


def test_prefill_matches_and_decoding_gives_the_same_bits(isa, case):
    answers, types, wanted = case
    runner, context = runner_for(answers, types, 1)
    whole = runner.evaluate(context, range(TOKENS), TOKENS)
    assert np.abs(whole - wanted).max() < 0.01
    assert (whole - wanted).std() < 0.0004

    runner, context = runner_for(answers, types, 3)
    for end in (255, 256, 257, 300, 301, 512, 513, 665, 666, 667, 767, 769, 770):
        assert np.array_equal(runner.evaluate(context, range(len(context), end))[0], whole[end - 1])
