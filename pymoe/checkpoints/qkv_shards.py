"""FP8 attention matrices that were quantised for tensor parallelism: Q, K and V together, in a shard for each rank.

A shard has its heads' rows of Q, then of K, then of V, and its tiles start anew. So a tile may span K and V, and the
last of each shard may be partial. Such a checkpoint's family gives their number as the setting `qkv_shards`.
"""

import numpy as np

from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight, joined
from pymoe.errors import ModelError

_FACTORS = "_proj.weight_scale_inv"


def with_row_factors(weights: dict[str, Weight], s: Settings, tile_rows: int) -> dict[str, Weight]:
    """The same tensors, but those matrices have their rows in the usual order, and a row of factors for each."""
    shards, changed = s.count("qkv_shards", least=1), dict[str, Weight]()
    for name, factors in weights.items():
        owner, _, kind = name.removesuffix(_FACTORS).rpartition(".")
        if not name.endswith(_FACTORS) or (codes := weights.get(name.removesuffix("_scale_inv"))) is None:
            continue
        if kind == "qkv":
            order, tiles = _fused(name, codes, factors, s, shards, tile_rows)
            changed |= {name.removesuffix("_scale_inv"): codes.rows(order), name: factors.rows(tiles)}
        elif kind == "k" and factors.height != -(-codes.height // tile_rows):
            values, value_factors = weights.get(f"{owner}.v_proj.weight"), weights.get(other := f"{owner}.v{_FACTORS}")
            if not (values and value_factors):
                raise ModelError(f"{name} has more rows than its matrix has tiles, and there is no {other}")
            own = _apart(name, [codes, values], [factors, value_factors], shards, tile_rows)
            both = joined([factors, value_factors])
            changed |= {name: both.rows(own[0]), other: both.rows(own[1])}
    return weights | changed


def _fused(
    name: str, codes: Weight, factors: Weight, s: Settings, shards: int, tile_rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of Q, K and V in turn: the row of the one matrix that holds it, and its row of factors."""
    queries, pair = s.heads * s.head_size, s.head_size + s.count("v_head_dim", default=s.head_size)
    kv_heads, rest = divmod(codes.height - queries, pair)
    rows = codes.height // shards
    tiles = -(-rows // tile_rows)
    if rest or kv_heads < 1 or kv_heads % shards or s.heads % shards or factors.height != shards * tiles:
        raise ModelError(
            f"{name} has shape {factors.shape} and its codes {codes.shape}; expected {shards} equal shards"
        )
    ends = np.cumsum([queries, kv_heads * s.head_size]) // shards
    order = np.concatenate([part.ravel() for part in np.split(np.arange(codes.height).reshape(shards, -1), ends, 1)])
    return order, order // rows * tiles + order % rows // tile_rows


def _apart(name: str, codes: list[Weight], factors: list[Weight], shards: int, tile_rows: int) -> list[np.ndarray]:
    """For K and V in matrices of their own: each row's place among K's rows of factors followed by V's."""
    heights, counts = [each.height for each in codes], [each.height for each in factors]
    tiles = np.arange(sum(heights) // shards) // tile_rows
    if any(size % shards for size in heights + counts) or sum(counts) != shards * (tiles[-1] + 1):
        raise ModelError(f"{name} has {counts[0]} rows for a matrix of {heights[0]}; expected {shards} equal shards")
    by_shard = np.hstack([part.reshape(shards, -1) for part in np.split(np.arange(sum(counts)), counts[:1])])
    return [part.ravel() for part in np.split(by_shard[:, tiles], [heights[0] // shards], 1)]
