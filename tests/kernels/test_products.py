"""Dequantisation and matrix products, for every format on every instruction set."""

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from hypothesis import given, settings
from hypothesis import strategies as st
from random_weights import FLOAT_TYPES, TYPES, before_guard_page, exact_weights, random_weights, rounded_inputs

from pymoe import ops
from pymoe.errors import InputError

every_type = pytest.mark.parametrize("type", TYPES, ids=lambda type: type.name)
Q8_0, Q4_K = GGMLQuantizationType.Q8_0, GGMLQuantizationType.Q4_K


def columns_for(type):
    """More than one panel's worth, and no multiple of a panel or a vector where the format allows."""
    block = GGML_QUANT_SIZES[type][0]
    return -(-547 // block) * block


def inputs(tokens, columns, seed=1):
    random = np.random.default_rng(seed)
    x = random.standard_normal((tokens, columns), np.float32)
    x[:, ::97] *= 3000
    return x


def assert_product(found, data, type, x):
    weights, rounded = exact_weights(data, type), rounded_inputs(x, type)
    # Rounding errors scale with the terms that were added, a format's offsets among them.
    bound = 2e-6 * np.abs(rounded).sum(axis=1, keepdims=True) * np.abs(weights).max(axis=1)
    assert np.all(np.abs(found - rounded @ weights.T) <= bound)


@every_type
def test_dequantize_equals_the_gguf_package_bit_for_bit(isa, type):
    data = before_guard_page(random_weights(type, (37, columns_for(type))))
    assert ops.isa() == isa
    assert ops.dequantize(data, type).tobytes() == quants.dequantize(data, type).tobytes()


@every_type
def test_products_match_float64_and_do_not_depend_on_the_batch(isa, type):
    data = before_guard_page(random_weights(type, (77, columns_for(type))))
    x = inputs(130, columns_for(type))
    whole = ops.mul_mat(data, type, x)
    assert_product(whole, data, type, x)
    for tokens in (1, 2, 3, 4, 5, 6, 7, 13):
        assert np.array_equal(ops.mul_mat(data, type, x[-tokens:], threads=1), whole[-tokens:])


@every_type
def test_one_token_reads_nothing_past_whole_panels(isa, type):
    data, x = before_guard_page(random_weights(type, (64, columns_for(type)))), inputs(1, columns_for(type))
    assert_product(ops.mul_mat(data, type, x), data, type, x)


@pytest.mark.parametrize("type", [type for type in TYPES if type.name not in FLOAT_TYPES], ids=lambda type: type.name)
def test_extreme_codes_do_not_overflow(isa, type):
    x = np.ones((2, 256), np.float32) * np.float32([[1], [-1]])
    for fill in (0x00, 0x7F, 0x80, 0xFF):
        data = random_weights(type, (32, 256), fill=fill)
        assert_product(ops.mul_mat(data, type, x), data, type, x)
        assert_product(ops.mul_mat(data, type, x[:1]), data, type, x[:1])


@pytest.mark.parametrize("type", [Q4_K, GGMLQuantizationType.BF16], ids=lambda type: type.name)
def test_every_count_of_tokens_per_expert(isa, type):
    ids = np.random.default_rng(0).permutation(np.repeat(np.arange(130), np.arange(1, 131)))[:, None]
    data, x = random_weights(type, (130, 35, 256)), inputs(len(ids), 256)
    found = ops.mul_mat_id(data, type, x, ids)
    for expert in range(130):
        assert_product(found[ids[:, 0] == expert, 0], data[expert], type, x[ids[:, 0] == expert])


@settings(max_examples=60)
@given(st.sampled_from(TYPES), *(st.integers(1, most) for most in (9, 70, 3, 40, 5, 4)))
def test_mul_mat_id_is_mul_mat_with_each_pick(type, experts, rows, blocks, tokens, k, threads):
    columns = blocks * max(GGML_QUANT_SIZES[type][0], 7)
    data, x = random_weights(type, (experts, rows, columns)), inputs(tokens, columns)
    ids = np.random.default_rng(k).integers(0, experts, (tokens, k))
    each = np.stack([ops.mul_mat(matrix, type, x, threads=1) for matrix in data], axis=1)
    found = ops.mul_mat_id(data, type, x, ids, threads=threads)
    assert np.array_equal(found, np.take_along_axis(each, ids[:, :, None], axis=1))


def test_experts_that_are_not_picked_are_not_read():
    first = before_guard_page(random_weights(Q8_0, (32, 64)))
    stack = np.lib.stride_tricks.as_strided(first, (2, *first.shape), (first.nbytes, *first.strides))
    x = inputs(3, 64)
    assert_product(ops.mul_mat_id(stack, Q8_0, x, [[0]] * 3)[:, 0], first, Q8_0, x)


def test_views_of_any_strides_are_read_as_numpy_reads_them():
    data, x = random_weights(Q8_0, (40, 128)), inputs(6, 128)
    for weights, rows in [(data[::2], x[::2]), (data[::-1], x[::-1]), (np.asfortranarray(data), np.asfortranarray(x))]:
        assert np.array_equal(ops.mul_mat(weights, Q8_0, rows), ops.mul_mat(weights.copy(), Q8_0, rows.copy()))


def test_nan_is_not_lost_in_quantised_activations(isa):
    x = inputs(2, 64)
    x[0, 40] = np.nan
    found = ops.mul_mat(random_weights(Q8_0, (32, 64)), Q8_0, x)
    assert np.isnan(found[0]).all()
    assert np.isfinite(found[1]).all()


def test_empty_inputs_give_empty_outputs():
    data = random_weights(Q8_0, (2, 5, 32))
    assert ops.mul_mat(data[0], Q8_0, np.zeros((0, 32))).shape == (0, 5)
    assert ops.mul_mat_id(data, Q8_0, np.zeros((3, 32)), np.zeros((3, 0), int)).shape == (3, 0, 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": [[2]]}, "expected 0 to 1"),
        ({"ids": [[-1]]}, "expected 0 to 1"),
        ({"ids": [[0.0]]}, "expected integers"),
        ({"ids": [[0], [1]]}, "2 rows"),
        ({"x": np.zeros((1, 64))}, "64 columns"),
        ({"x": np.zeros(32)}, "tokens, columns"),
        ({"weights": np.zeros((2, 5, 33), np.uint8)}, "33 bytes"),
        ({"weights": np.zeros((2, 5, 34), np.float32)}, "uint8"),
        ({"weights": np.zeros((5, 34), np.uint8)}, "3 dimensions"),
        ({"type": 26}, "no kernels for the type I32"),
        ({"type": None}, "no kernels"),
        ({"threads": 0}, "threads"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"weights": np.zeros((2, 5, 34), np.uint8), "type": Q8_0, "x": np.zeros((1, 32)), "ids": [[0]]}
    with pytest.raises(InputError, match=message):
        ops.mul_mat_id(**arguments | change)


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("PYMOE_ISA", "altivec")
    with pytest.raises(InputError, match="this CPU runs scalar"):
        ops.isa()
