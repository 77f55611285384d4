"""What random weights leave open: every entry of every table, and the formats that the gguf package cannot decode."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants
from random_weights import before_guard_page, random_weights, rounded_inputs

from pymoe import ops


@pytest.mark.parametrize("name", ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "NVFP4"])
def test_every_table_entry_is_right(isa, name):
    type = GGMLQuantizationType[name]
    data = random_weights(type, (1024, 256))  # 16 draws for each entry of the largest grid
    assert ops.dequantize(data, type).tobytes() == quants.dequantize(data, type).tobytes()


def packed_codes(name, rows, blocks):
    """Random blocks of Q1_0 or Q2_0, and their weights."""
    random = np.random.default_rng(0)
    scales = random.standard_normal((rows, blocks, 1)).astype(np.float16)
    codes = random.integers(0, 256, (rows, blocks, 16), np.uint8)
    bits = np.unpackbits(codes, axis=2, bitorder="little").astype(np.float32)
    levels = 2 * bits - 1 if name == "Q1_0" else bits[..., ::2] + 2 * bits[..., 1::2] - 1
    data = np.concatenate([scales.view(np.uint8), codes], axis=2).reshape(rows, -1)
    return before_guard_page(data), (levels * scales).reshape(rows, -1)


@pytest.mark.parametrize("name", ["Q1_0", "Q2_0"])
def test_formats_of_one_and_two_bits_follow_their_definitions(isa, name):
    data, weights = packed_codes(name, 77, 9)
    assert ops.dequantize(data, name).tobytes() == weights.tobytes()

    x = np.random.default_rng(1).standard_normal((7, weights.shape[1]), np.float32)
    found = ops.mul_mat(data, name, x)
    np.testing.assert_allclose(found, rounded_inputs(x, GGMLQuantizationType.Q8_0) @ weights.T, atol=1e-4)
    assert np.array_equal(ops.mul_mat(data, name, x[:1]), found[:1])
