"""Checkpoints that are published quantised, with each matrix in two tensors: its codes and its scales."""

from functools import cache

import numpy as np

from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import F32, Rows, Weight
from pymoe.errors import ModelError
from pymoe.files.formats import format_named


def join_scales(weights: dict[str, Weight], settings: Settings) -> dict[str, Weight]:
    """The same tensors, with each such pair made one under the name that it has in a plain checkpoint."""
    quantization = settings.section("quantization_config")
    method = quantization.text("quant_method", default="")
    if method not in ("", "mxfp4", "fp8"):
        raise ModelError(f"{settings.path}: the weights are quantised with {method}; expected floats, mxfp4 or fp8")
    joined = dict(weights)
    for name, scales in weights.items():
        if name.endswith("_scales") and (codes := joined.pop(f"{name.removesuffix('_scales')}_blocks", None)):
            del joined[name]
            joined[name.removesuffix("_scales")] = _mxfp4(name, codes, scales)
        elif name.endswith("_scale_inv") and (codes := joined.get(name.removesuffix("_scale_inv"))):
            del joined[name]
            tile = quantization.counts("weight_block_size", [128, 128])
            joined[name.removesuffix("_scale_inv")] = _fp8(name, codes, scales, tile)
        elif name.endswith(".scale") and (codes := joined.get(plain := name.removesuffix("scale") + "weight")):
            del joined[name]
            is_fp4 = codes.format.name == "I8"
            joined[plain] = _fp4(name, codes, scales) if is_fp4 else _fp8(name, codes, _as_factors(scales), [128, 128])
    return joined


def _as_factors(scales: Weight) -> Weight:
    """Bytes are powers of two."""
    if scales.format.name != "I8":
        return scales
    return Weight(F32, scales.shape, lambda matrix, rows: np.exp2(scales.read(matrix, rows) - np.float32(127)))


def _fp4(name: str, codes: Weight, scales: Weight) -> Weight:
    """Codes [rows, bytes] with a power of two for every 16 bytes."""
    if len(scales.shape) != 2 or codes.shape != (scales.height, 16 * scales.width) or scales.format.name != "I8":
        raise ModelError(f"{name} has shape {scales.shape} and its codes {codes.shape}; expected 16 bytes to a scale")

    def read(_: int, rows: Rows) -> np.ndarray:
        return _mxfp4_rows(codes.read(0, rows), scales.read(0, rows))

    return Weight(format_named("MXFP4"), (codes.height, 2 * codes.width), read)


def _mxfp4_rows(pairs: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """A checkpoint's byte holds values 2j and 2j + 1, and GGUF's j and j + 16."""
    nibbles = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*scales.shape, 32)
    parts = [scales[..., None], nibbles[..., :16] | nibbles[..., 16:] << 4]
    return np.concatenate(parts, axis=-1).reshape(len(scales), -1)


def _mxfp4(name: str, codes: Weight, scales: Weight) -> Weight:
    """Codes [experts, rows, blocks, 16] and scales [experts, rows, blocks] become GGUF's blocks, without loss."""
    if (
        codes.shape != (*scales.shape, 16)
        or len(scales.shape) != 3
        or {codes.format.name, scales.format.name} != {"I8"}
    ):
        raise ModelError(f"{name} has shape {scales.shape} and its blocks {codes.shape}; expected 16 bytes to a scale")
    experts, height, blocks = scales.shape

    def read(expert: int, rows: Rows) -> np.ndarray:
        first_blocks = (expert * height + np.arange(height)[rows, None]) * blocks
        return _mxfp4_rows(codes.read(0, first_blocks + np.arange(blocks)), scales.read(expert, rows))

    return Weight(format_named("MXFP4"), (experts, height, blocks * 32), read, experts)


@cache
def _fp8_values() -> np.ndarray:
    exponent, fraction = np.divmod(np.arange(128), 8)
    magnitudes = np.where(exponent, (8 + fraction) * 2.0 ** (exponent - 10), fraction * 2.0**-9)
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


def _fp8(name: str, codes: Weight, scales: Weight, tile: list[int]) -> Weight:
    """E4M3 codes, with a factor for each tile of rows and columns."""
    if not (
        codes.format.name == "F8_E4M3"
        and codes.count == scales.count
        and len(tile) == 2
        and all(tile)
        and scales.shape == (*codes.shape[:-2], -(-codes.height // tile[0]), -(-codes.width // tile[1]))
    ):
        raise ModelError(f"{name} has shape {scales.shape}; expected a factor for each {tile} of F8_E4M3 {codes.shape}")

    def read(matrix: int, rows: Rows) -> np.ndarray:
        factors = scales.values(matrix, np.arange(codes.height)[rows] // tile[0])
        return _fp8_values()[codes.read(matrix, rows)] * factors[:, np.arange(codes.width) // tile[1]]

    return Weight(F32, codes.shape, read, codes.count)
