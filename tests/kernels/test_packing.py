"""Packed layouts, ways of fetching and divisions of the work: none may change a bit of a product."""

from itertools import pairwise

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from hypothesis import given, settings
from hypothesis import strategies as st
from random_weights import FLOAT_TYPES, TYPES, before_guard_page, random_weights

from pymoe import ops
from pymoe.engine import fetching
from pymoe.engine.threads import workers
from pymoe.kernels import _runtime
from pymoe.kernels._kernels import PACKED, PANEL_ROWS, Kernels
from pymoe.kernels.isa import chosen_kernels

INTEGER_TYPES = [type for type in TYPES if type.name not in FLOAT_TYPES]
WAYS = [(1, 8192), (2, 0), (4, 3000), (4, 1 << 20)]


def pack(type, data, columns):
    kernels = chosen_kernels()
    packed = before_guard_page(np.empty(kernels.packed_bytes(type, len(data), columns), np.uint8))
    kernels.pack(type, data.ctypes.data, data.strides[0], len(data), columns, packed.ctypes.data)
    return packed


def packed_product(type, data, x, threads=1, nodes=1):
    """`data` times `x`, with each node's panels packed on their own. No graph is involved."""
    kernels, (tokens, columns), rows = chosen_kernels(), x.shape, len(data)
    edges = [-(-rows // PANEL_ROWS) * node // nodes * PANEL_ROWS for node in range(nodes + 1)]
    homes = [pack(type, data[start:stop], columns) if stop > start else data for start, stop in pairwise(edges)]
    table = np.array([home.ctypes.data for home in homes], np.uintp)
    stride = kernels.packed_bytes(type, 1, columns) // PANEL_ROWS
    matrix = table.ctypes.data, 0, 0, stride, type + PACKED, 1, rows, columns, nodes, 0, 0
    quantize = _runtime.Op(_runtime.Kind.QUANTIZE, {}, [], 0, 1, columns, 0, False)
    multiply = _runtime.Op(_runtime.Kind.MATMUL, {"cap": 0}, [matrix], 0, 1, rows, 0, False)
    blocks = "arena", 0, columns // 32 * _runtime.BLOCK_BYTES, 0
    quantize.place([("constant", x.ctypes.data, x.strides[0], 0)], blocks, 0)
    multiply.place([blocks], ("output", 0, 4 * rows, 0), tokens * blocks[2])
    arena = np.zeros(tokens * blocks[2] + multiply.workspace_bytes(tokens), np.uint8)
    room = _runtime.ROOM_HEAD + multiply.scratch_bytes()
    rooms, out = np.zeros(threads * room, np.uint8), np.empty((tokens, rows), np.float32)
    memory = arena.ctypes.data, rooms.ctypes.data, room, 0
    program = _runtime.Program(kernels, [[quantize], [multiply]], *memory, threads, nodes)
    step = _runtime.Step([([0] * tokens, 0, tokens, 0, 0, 0, 0, 0, 0, (), 0, False, None)], 0, out.ctypes.data, 0)
    pool, stage = _runtime.Pool(threads, 1, nodes), 0
    while stage < 2:
        stage, _ = program.run(pool, step, stage, 2, False)
    return out


def inputs(tokens, columns):
    return np.random.default_rng(1).standard_normal((tokens, columns), np.float32)


def test_x86_packs_every_integer_format_and_no_other(isa):
    packs = [type for type in TYPES if chosen_kernels().packed_bytes(type, 32, 256)]
    assert packs == (INTEGER_TYPES if isa.startswith("avx") else [])


@pytest.mark.parametrize("type", INTEGER_TYPES, ids=lambda type: type.name)
def test_a_packed_copy_gives_the_same_bits_and_is_read_no_further_than_it_goes(isa, type):
    kernels, block = chosen_kernels(), GGML_QUANT_SIZES[type][0]
    if not kernels.packed_bytes(type, 32, 256):
        pytest.skip(f"{isa} has no packed layout")
    columns, usual = -(-2850 // block) * block, kernels.fetching  # long enough for four streams, with a short last turn
    data, x = before_guard_page(random_weights(type, (77, columns))), inputs(7, columns)
    wanted = ops.mul_mat(data, type, x, threads=1)
    for tokens in 3, 4, 7:
        assert packed_product(type, data, x[:tokens]).tobytes() == wanted[:tokens].tobytes()
    try:
        for kernels.fetching in WAYS:
            for tokens in 1, 2:
                assert packed_product(type, data, x[:tokens]).tobytes() == wanted[:tokens].tobytes()
    finally:
        kernels.fetching = usual


@settings(max_examples=30)
@given(st.integers(1, 700), st.integers(1, 3), st.sampled_from([(2, 2), (4, 4), (7, 3), (20, 1), (36, 4)]))
def test_any_division_among_nodes_and_teams_gives_the_same_bits(rows, tokens, machine):
    type = GGMLQuantizationType.Q4_0
    if not chosen_kernels().packed_bytes(type, 32, 64):
        pytest.skip("this instruction set has no packed layout")
    data, x = random_weights(type, (rows, 64)), inputs(tokens, 64)
    assert np.array_equal(packed_product(type, data, x, *machine), ops.mul_mat(data, type, x, threads=1))


@pytest.mark.parametrize(("gain", "chosen"), [(1.2, 4), (1.005, 0)])
def test_a_way_of_fetching_is_chosen_only_if_it_is_clearly_faster(monkeypatch, gain, chosen):
    kernels, run = Kernels(chosen_kernels().name), fetching._Trial.seconds
    if not kernels.packed_bytes(GGMLQuantizationType.Q4_K, 32, 256):
        pytest.skip("this instruction set has no packed layout")
    monkeypatch.setattr(fetching, "LEAST_BYTES", 1)
    monkeypatch.setattr(
        fetching._Trial,
        "seconds",
        lambda trial: run(trial) and 1 / (gain if kernels.fetching == fetching.WAYS[4] else 1),
    )
    fetching.choose_fetching([before_guard_page(np.ones(2 * 768 * 1152, np.uint8))], kernels, workers(2))
    assert kernels.fetching == fetching.WAYS[chosen]
