"""Checkpoints that are published quantised, with each matrix in two tensors: its codes and its scales."""

import math
import re
from collections.abc import Collection
from functools import cache

import numpy as np

from pymoe.checkpoints.qkv_shards import with_row_factors
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import F32, Rows, Weight
from pymoe.errors import ModelError
from pymoe.files.formats import format_named

#: Scales of activations and of the KV cache, which engines that compute in FP8 need, and the shape of packed codes.
_UNUSED = re.compile(r"(?:[._]activation_scale|[._]input_scale|\.[kv]_scale|\.qscale_act|\.weight_shape)$")
_EXPECTED = "expected floats, FP8, MXFP4 or symmetric INT4"
#: From the end of the scales' name to the ends that their codes' name may have. The first that fits is taken.
_ENDINGS = {
    "_scales": ("_blocks",),
    "_scale_inv": ("",),
    ".weight_scale": (".weight", ".weight_packed"),
    ".qscale_weight": (".weight",),
    ".scale": (".weight",),
}


def fp8_tile(settings: Settings) -> list[int]:
    """The rows and columns that share a factor, where a matrix has several. Refuses quantisations that we lack."""
    quantization = settings.section("quantization_config")
    method = quantization.text("quant_method", default="")
    tile = quantization.counts("weight_block_size", [1, 32] if method == "mxfp8" else [128, 128])
    if method in ("", "mxfp4", "fp8", "mxfp8"):
        return tile
    kind = quantization.text("quant_algo", "format", default="")
    groups = quantization.section("config_groups")
    schemes = [groups.section(name).section("weights") for name in groups.values]
    if method == "modelopt" and kind.startswith("FP8"):
        return tile
    if method == "compressed-tensors" and schemes and all(_is_readable(kind, scheme) for scheme in schemes):
        return next((scheme.counts("block_structure") for scheme in schemes if "block_structure" in scheme), tile)
    found = f"{method} {kind}".strip()
    raise ModelError(f"{settings.path}: the weights are quantised with {found:.60}; {_EXPECTED}")


def _is_readable(format: str, scheme: Settings) -> bool:
    """For one group of matrices in a compressed-tensors checkpoint."""
    bits, is_grouped = scheme.count("num_bits"), "group_size" in scheme
    if format == "float-quantized":
        return bits == 8 and not is_grouped
    is_plain = scheme.flag("symmetric", True) and scheme.values.get("actorder") not in (True, "group", "dynamic")
    return format in ("mxfp4-pack-quantized", "pack-quantized") and bits == 4 and is_plain


def plain_names(names: Collection[str]) -> set[str]:
    """The names that `join_scales` will leave, for when only the index is known."""
    _refuse_nvfp4(names)
    return {_plain(name) for name in names if not _codes_of(name, names) and not _UNUSED.search(name)}


def join_scales(weights: dict[str, Weight], settings: Settings) -> dict[str, Weight]:
    """The same tensors, with each such pair made one under the name that it has in a plain checkpoint."""
    _refuse_nvfp4(weights)
    tile = fp8_tile(settings)
    if "qkv_shards" in settings and tile and tile[0]:
        weights = with_row_factors(weights, settings, tile[0])
    joined = {name: each for name, each in weights.items() if not _UNUSED.search(name)}
    for name, scales in weights.items():
        if name not in joined or not (partner := _codes_of(name, joined)):
            continue
        codes = joined.pop(partner)
        del joined[name]
        if name.endswith("_scales"):
            weight = _mxfp4(name, codes, scales)
        elif codes.format.name == "I8":
            weight = _fp4(name, codes, scales)
        elif codes.format.name == "I32":
            weight = _int4(name, codes, scales)
        else:
            weight = _fp8(name, codes, _as_factors(scales), tile)
        joined[_plain(partner)] = weight
    return joined


def _refuse_nvfp4(names: Collection[str]) -> None:
    """Some such checkpoints do not say so in config.json, but only NVFP4 has scales of scales."""
    for name in names:
        if name.endswith(".weight_scale_2"):
            raise ModelError(f"{name} shows that the weights are quantised with NVFP4; {_EXPECTED}")


def _codes_of(name: str, names: Collection[str]) -> str:
    """The name of the codes whose scales `name` holds. It is empty for any other tensor."""
    ending = next(filter(name.endswith, _ENDINGS), "")
    candidates = (name.removesuffix(ending) + other for other in _ENDINGS.get(ending, ()))
    return next((candidate for candidate in candidates if candidate in names), "")


def _plain(name: str) -> str:
    return name.removesuffix("_blocks").removesuffix("_packed")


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


def _int4(name: str, codes: Weight, scales: Weight) -> Weight:
    """Words of eight nibbles, lowest first and offset by 8, with a factor for each group of columns in a row."""
    width = 8 * codes.width
    if len(codes.shape) != 2 or scales.shape != (codes.height, scales.width) or width % scales.width:
        raise ModelError(f"{name} has shape {scales.shape} and its codes {codes.shape}; expected equal groups in a row")

    def read(_: int, rows: Rows) -> np.ndarray:
        pairs, factors = codes.read(0, rows), scales.values(0, rows)
        groups = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*factors.shape, -1)
        return ((groups - np.float32(8)) * factors[..., None]).reshape(-1, width)

    return Weight(F32, (codes.height, width), read)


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
    if len(codes.shape) == 2 and len(scales.shape) == 4 and scales.shape[1::2] == (1, 1):  # as ModelOpt shapes them
        scales = scales.computed(lambda factors: factors[:, 0, :, 0])
    tiles = [*([[1, tile[1]], tile] if len(tile) == 2 and all(tile) else []), [1, width], [height, width]]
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
