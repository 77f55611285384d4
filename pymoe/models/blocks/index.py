"""The small attention that picks which positions the large one reads."""

from pymoe.errors import ModelError
from pymoe.graph.attention import Picks, rank
from pymoe.graph.functions import Rope, centred, rms
from pymoe.graph.values import Value
from pymoe.models.blocks.network import Layer

MOST_PICKS, LONGEST_RUN = 1 << 16, 1 << 10


def index_shape(layer: Layer) -> tuple[int, int]:
    """Its heads, and their width."""
    heads, width = (layer.config.integer(f"attention.indexer.{key}", least=1) for key in ("head_count", "key_length"))
    return heads, width


def budget(layer: Layer, run: int = 1) -> int:
    """How many runs of positions are picked."""
    key = "attention.indexer.top_k"
    if (positions := layer.config.integer(key, least=1, most=MOST_PICKS)) % run:
        raise ModelError(f"{layer.config.full_key(key)} is {positions}; expected a multiple of {run}")
    return positions // run


def index_keys(layer: Layer, x: Value) -> Value:
    width = index_shape(layer)[1]
    normalized = rms(
        centred(layer.linear("indexer.attn_k", x, width)), 1e-6, layer.vector("indexer.k_norm.weight", width)
    )
    return normalized + layer.vector("indexer.k_norm.bias", width)


def pick(layer: Layer, x: Value, narrow: Value, keys: Value, rope: Rope, most: int, run: int = 1) -> Picks:
    """`narrow` is the low-rank form of the attention's queries. No factor common to all ratings is applied."""
    heads, width = index_shape(layer)
    queries = rope(layer.linear("indexer.attn_q_b", narrow, heads * width).heads(heads))
    return rank(queries, keys, layer.linear("indexer.proj", x, heads), most, run)


def has_index(layer: Layer, usually: bool = True) -> bool:
    """The other layers read what the last index picked. A draft head is not listed."""
    key, layers = "attention.indexer.types", layer.config.layer_count
    return bool(layer.config.listed(key, layers)[layer.index]) if key in layer.config else usually


def earlier(layer: Layer, picks: Picks | None) -> Picks:
    if not picks:
        raise ModelError(f"layer {layer.index} reuses the picks of an earlier index, but there is none")
    return picks
