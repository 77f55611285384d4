"""Checkpoints that are published quantised, with each matrix in two tensors: its codes and its scales."""

import math
import re
from collections.abc import Collection
from functools import cache

import numpy as np

from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import F32, Rows, Weight
from pymoe.errors import ModelError
from pymoe.files.formats import format_named

#: Scales of activations and of the KV cache, which engines that compute in FP8 need. They do not concern the weights.
_UNUSED_SCALE = re.compile(r"(?:[._]activation_scale|[._]input_scale|\.[kv]_scale)$")
_SCALES = re.compile(r"(?:_scales|_scale_inv|\.scale|(?<=\.weight)_scale)$")


def fp8_tile(settings: Settings) -> list[int]:
    """The rows and columns that share a factor, where a matrix has several. Refuses any quantisation but ours."""
    quantization = settings.section("quantization_config")
    method, tile = quantization.text("quant_method", default=""), quantization.counts("weight_block_size", [128, 128])
    if method == "compressed-tensors" and quantization.text("format", default="") == "float-quantized":
        groups = quantization.section("config_groups")
        schemes = [groups.section(name).section("weights") for name in groups.values]
        tiles = [scheme.counts("block_structure") for scheme in schemes if "block_structure" in scheme]
        if all(scheme.count("num_bits") == 8 and "group_size" not in scheme for scheme in schemes):
            return next(iter(tiles), tile)
    if method in ("", "mxfp4", "fp8", "mxfp8") or (method, quantization.values.get("quant_algo")) == (
        "modelopt",
        "FP8",
    ):
        return tile
    raise ModelError(f"{settings.path}: the weights are quantised with {method:.60}; expected floats, MXFP4 or FP8")


def plain_names(names: Collection[str]) -> set[str]:
    """The names that `join_scales` will leave, for when only the index is known."""
    scales = {name for name in names if _codes_of(name) in names or _UNUSED_SCALE.search(name)}
    return {name.removesuffix("_blocks") for name in names if name not in scales}


def join_scales(weights: dict[str, Weight], settings: Settings) -> dict[str, Weight]:
    """The same tensors, with each such pair made one under the name that it has in a plain checkpoint."""
    tile, joined = fp8_tile(settings), {name: each for name, each in weights.items() if not _UNUSED_SCALE.search(name)}
    for name, scales in weights.items():
        if (partner := _codes_of(name)) not in joined or name not in joined:
            continue
        codes = joined.pop(partner)
        del joined[name]
        if name.endswith("_scales"):
            joined[partner.removesuffix("_blocks")] = _mxfp4(name, codes, scales)
        elif codes.format.name == "I8":
            joined[partner] = _fp4(name, codes, scales)
        else:
            joined[partner] = _fp8(name, codes, _as_factors(scales), tile)
    return joined


def _codes_of(name: str) -> str:
    """The name of the codes, if `name` could be that of their scales."""
    if not (ending := _SCALES.search(name)):
        return ""
    return name[: ending.start()] + {"_scales": "_blocks", ".scale": ".weight"}.get(ending[0], "")


def _as_factors(scales: Weight) -> Weight:
    """Bytes are powers of two."""
    if scales.format.name != "I8":
        return scales
    return Weight(
        F32, scales.shape, lambda matrix, rows: np.exp2(scales.read(matrix, rows) - np.float32(127)), scales.count
    )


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
    """E4M3 codes, with a factor for each tile, each row, each matrix of a stack, or the whole tensor."""
    stack, height, width = codes.shape[:-2], codes.height, codes.width
    tiles = [*([tile] if len(tile) == 2 and all(tile) else []), [1, width], [height, width]]
    grids = {(*stack, -(-height // rows), -(-width // columns)): (rows, columns) for rows, columns in tiles}
    # Factors may lack their last dimensions of 1. A single one serves a whole stack.
    shape = (*scales.shape, 1, 1)[: max(len(codes.shape), len(scales.shape))]
    is_single = math.prod(scales.shape) == 1
    fits = is_single or (shape in grids and scales.width == shape[-1])
    if codes.format.name != "F8_E4M3" or len(codes.shape) < 2 or not fits:
        raise ModelError(
            f"{name} has shape {scales.shape} and its codes are {codes.format.name} {codes.shape}; "
            f"expected F8_E4M3, with a factor for each matrix, each row or each tile of {tile}"
        )
    tile_rows, tile_columns = (height, width) if is_single else grids[shape]
    by_matrix = scales if is_single else scales.divided(codes.count)

    def read(matrix: int, rows: Rows) -> np.ndarray:
        factors = by_matrix.values(0 if is_single else matrix, np.arange(height)[rows] // tile_rows)
        return _fp8_values()[codes.read(matrix, rows)] * factors[:, np.arange(width) // tile_columns]

    return Weight(F32, codes.shape, read, codes.count)
