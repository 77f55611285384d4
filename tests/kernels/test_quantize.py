"""The quantisers, held to the gguf package's."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pymoe.errors import InputError
from pymoe.kernels.quantize import WRITABLE, quantize

FIXED = [Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1]
#: llama.cpp's root-mean-square error on `normal(64, 1024)`.
PEER_ERRORS = {Type.Q4_K: 0.07096, Type.Q5_K: 0.03589, Type.Q6_K: 0.01758}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def error(values, type):
    return gguf.dequantize(quantize(values, type), type) - values


@pytest.mark.parametrize("type", FIXED, ids=lambda type: type.name)
def test_same_bytes_as_the_gguf_package(type):
    values = normal(3, 11, 256) * np.logspace(-8, 2, 11, dtype=np.float32)[:, None]
    values[1] = np.round(normal(11, 256) * 3)  # ties
    values[2, 0] = 1
    assert np.array_equal(quantize(values, type), gguf.quantize(values, type).view(np.uint8))


def test_every_half_and_every_tie_between_halves_rounds_as_in_numpy():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    edges = np.float32([65519.9, 65520, 1e9, np.inf, np.nan])
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), edges])
    with np.errstate(over="ignore"):
        for signed in (values, -values):
            assert np.array_equal(quantize(signed, Type.F16), signed.astype(np.float16).view(np.uint8))


@pytest.mark.parametrize("type", PEER_ERRORS, ids=lambda type: type.name)
@pytest.mark.parametrize("scale", [0.005, 1, 3000])
def test_k_quants_are_as_accurate_as_llama_cpp(type, scale):
    assert np.sqrt(np.mean(error(normal(64, 1024) * scale, type) ** 2)) / scale < PEER_ERRORS[type]


@pytest.mark.parametrize("type", PEER_ERRORS, ids=lambda type: type.name)
@pytest.mark.parametrize("value", [0, 1, -1, 1e-38])
def test_constant_blocks(type, value):
    assert np.abs(error(np.full(256, value, np.float32), type)).max() <= 2e-3 * abs(value) + 1e-30


@settings(derandomize=True, max_examples=60, deadline=None)
@given(arrays(np.float32, 256, elements=st.floats(-1e4, 1e4, width=32)), st.sampled_from(WRITABLE))
def test_any_block_stays_near_its_values(values, name):
    share = {"Q2_K": 0.7, "Q3_K": 0.4, "IQ4_XS": 0.25, "IQ4_NL": 0.25}.get(name, 1 / 7)  # fewer or uneven levels
    assert np.abs(error(values, Type[name])).max() <= np.abs(values).max() * share + 1e-6


def test_threads_and_strides_do_not_change_the_bytes():
    values = normal(1024, 1100)
    assert np.array_equal(quantize(values.T, Type.Q4_K, threads=3), quantize(values.T.copy(), "q4_k", threads=1))
    assert quantize(np.zeros((0, 256)), Type.Q6_K).shape == (0, 210)


@pytest.mark.parametrize(
    ("values", "type", "mention"),
    [
        (np.zeros(100), Type.Q4_K, "row of 100 values"),
        (np.zeros(256), Type.IQ2_XS, "IQ2_XS"),
        (np.zeros(256), 139, "139"),
        (np.zeros(256, complex), Type.Q8_0, "complex"),
        (np.float32(1), Type.F16, r"shape \(\)"),
        (np.full(256, np.nan), Type.Q6_K, "nan"),
        (np.full(32, 1e7), Type.Q8_0, "1e\\+07"),
    ],
)
def test_refusals(values, type, mention):
    with pytest.raises(InputError, match=mention):
        quantize(values, type)
