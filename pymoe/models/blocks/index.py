"""The small attention that picks which positions the large one reads."""

from pymoe.checkpoints.names import Keys, Names
from pymoe.checkpoints.settings import Settings
from pymoe.errors import ModelError
from pymoe.graph.attention import Picks, rank
from pymoe.graph.functions import Rope
from pymoe.graph.values import Value
from pymoe.models.blocks.network import Layer

MOST_PICKS, LONGEST_SEGMENT = 1 << 16, 1 << 10


def index_shape(layer: Layer) -> tuple[int, int]:
    """The index's heads, and their width."""
    heads, width = (layer.config.integer(f"attention.indexer.{key}", least=1) for key in ("head_count", "key_length"))
    return heads, width


def budget(layer: Layer, segment: int = 1) -> int:
    """How many segments of positions are picked."""
    key = "attention.indexer.top_k"
    if (positions := layer.config.integer(key, least=1, most=MOST_PICKS)) % segment:
        raise ModelError(f"{layer.config.full_key(key)} is {positions}; expected a multiple of {segment}")
    return positions // segment


def index_keys(layer: Layer, x: Value, epsilon: float = 1e-6) -> Value:
    return layer.layer_norm("indexer.k_norm", layer.linear("indexer.attn_k", x, index_shape(layer)[1]), epsilon)


def pick(layer: Layer, x: Value, narrow: Value, keys: Value, rope: Rope, most: int, segment: int = 1) -> Picks:
    """The `most` best segments. The index's queries come from `narrow`, the attention's low-rank queries."""
    heads, width = index_shape(layer)
    queries = rope(layer.linear("indexer.attn_q_b", narrow, heads * width).heads(heads))
    return rank(queries, keys, layer.linear("indexer.proj", x, heads), most, segment)


def has_index(layer: Layer, usually: bool = True) -> bool:
    """Whether the layer has an index of its own. The others read what the last one picked."""
    key, layers = "attention.indexer.types", layer.config.layer_count
    return bool(layer.config.listed(key, layers)[layer.index]) if key in layer.config else usually


def earlier(layer: Layer, picks: Picks | None) -> Picks:
    if not picks:
        raise ModelError(f"layer {layer.index} reuses the picks of an earlier index, but there is none")
    return picks


INDEX: Names = {
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.weights_proj": "indexer.proj",
}


def index_settings(s: Settings) -> Keys:
    names = {"head_count": "index_n_heads", "key_length": "index_head_dim", "top_k": "index_topk"}
    return {f"attention.indexer.{key}": s.count(name) for key, name in names.items()}


def own_indexes(s: Settings) -> list[bool]:
    """For each layer, whether it has an index or reads what the last one picked."""
    if "indexer_types" in s:
        return [kind == "full" for kind in s.per_layer("indexer_types", "full", "shared")]
    s.expect(index_topk_pattern=None)
    period, first = s.count("index_topk_freq", default=1) or 1, s.count("index_skip_topk_offset", default=2)
    return [max(layer + 1 - first, 0) % period == 0 for layer in range(s.layers)]
