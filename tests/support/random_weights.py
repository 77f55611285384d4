"""Random weights in every stored format, and what the gguf package says that they mean."""

import ctypes
import mmap
import sys

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

FLOAT_TYPES = ["F32", "F16", "BF16"]
# Where a block keeps its F16 factors. Any other byte may hold anything.
HALF_OFFSETS = {
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q8_0": [0],
    "MXFP4": [],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
    "NVFP4": [],
    **{name: [0] for name in ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S")},
    "IQ1_M": [],
    "TQ1_0": [52],
    "TQ2_0": [64],
}
TYPES = [GGMLQuantizationType[name] for name in (*FLOAT_TYPES, *HALF_OFFSETS)]


def random_weights(type, shape, seed=0, fill=None):
    """uint8 [..., row bytes] for `shape` [..., columns]. `fill` sets every code byte, for the extremes."""
    random = np.random.default_rng(seed)
    if type.name in FLOAT_TYPES:
        return quants.quantize(random.standard_normal(shape, np.float32), type).view(np.uint8)
    block, size = GGML_QUANT_SIZES[type]
    blocks = random.integers(0, 256, (int(np.prod(shape)) // block, size), np.uint8)
    if fill is not None:
        blocks[:] = fill
    for offset in HALF_OFFSETS[type.name]:
        # Both signs, and down into the subnormal halves, where the scales of K formats often are.
        factors = random.standard_normal(len(blocks)) * 10.0 ** random.uniform(-5.5, -3, len(blocks))
        blocks[:, offset : offset + 2] = factors.astype(np.float16)[:, None].view(np.uint8)
    if type.name == "MXFP4":
        blocks[:, 0] = random.integers(116, 124, len(blocks))
    if type.name == "IQ1_M":  # the top nibble of its factor, which holds the sign and the high bits of the exponent
        blocks[:, 55] &= 0x9F
    return blocks.reshape(*shape[:-1], -1)


def exact_weights(data, type):
    return quants.dequantize(np.ascontiguousarray(data), type).astype(np.float64)


def rounded_inputs(x, type):
    """What a format's kernels multiply: int8 in groups of 32, unless the weights are floats."""
    if type.name in FLOAT_TYPES:
        return x.astype(np.float64)
    groups = x.reshape(len(x), -1, 32)
    largest = np.maximum(np.abs(groups).max(axis=2, keepdims=True), np.float32(2.0**-107))
    return (np.rint(groups * (np.float32(127) / largest)) * largest.astype(np.float64) / 127).reshape(x.shape)


def forbid(pages):
    """Make reading that memory a crash."""
    span = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.nbytes)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(*span, 1, ctypes.byref(ctypes.c_uint32()))
    else:
        assert ctypes.CDLL(None).mprotect(*span, 0) == 0


def before_guard_page(data):
    """A copy that ends where readable memory does."""
    size = -(-data.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    forbid(whole[size:])
    copy = whole[size - data.nbytes : size].reshape(data.shape)
    copy[...] = data
    return copy
