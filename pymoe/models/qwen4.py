"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's mixers on gated residual streams, with an index and hashed n-grams."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np

from pymoe.checkpoints.names import Keys, Names, plus_one
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight, joined, whole_numbers
from pymoe.errors import ModelError
from pymoe.graph.attention import pool, rank
from pymoe.graph.functions import apply, convolve, matmul, total
from pymoe.graph.values import Value
from pymoe.kernels._runtime import EARLIER, Kind
from pymoe.models.blocks import index
from pymoe.models.blocks.attention import linears
from pymoe.models.blocks.drafts import after_layers, join_projections
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.gated_delta import HYBRID_DECODER, delta_net, gated_attention, hybrid_keys, is_recurrent
from pymoe.models.blocks.network import Layer, Network, Tensors
from pymoe.models.blocks.rotary import rotary
from pymoe.models.blocks.streams import spread, summed
from pymoe.models.family import Family


def qwen4(net: Network) -> Value:
    streams, hashing = spread(net), net.config.listed("ple.layers", 0) if "ple.layers" in net.config else []
    for layer in net.layers():
        if layer.index in hashing:
            streams = streams + _from_ngrams(layer, streams)
        streams = _block(layer, streams, _delta_net if is_recurrent(layer) else _attention)
    return matmul(net.head, _read(net, "output_hc", streams)[0].named("output_norm"))


def _block(layer: Layer, streams: Value, mixer: Callable[[Layer, Value], Value]) -> Value:
    experts = partial(feed_forward, router=Router.from_keys(layer.config, "softmax", renormalize=True))
    return _through(layer, "hc_ffn", _through(layer, "hc_attn", streams, mixer), experts).named("out")


def _draft_block(layer: Layer, streams: Value) -> Value:
    return _read(layer, "nextn.hc_head", _block(layer, streams, _attention))[0]


def _delta_net(layer: Layer, x: Value) -> Value:
    return delta_net(layer, x, "silu" if layer.config.flag("ssm.silu_gate", False) else "sigmoid")


def _read(owner: Tensors, name: str, streams: Value, parts: int = 1) -> list[Value]:
    """The gated mean of the streams and, if two parts are asked for, the logits of what each takes back."""
    count, x = streams.head_count, owner.norm(f"{name}_norm", streams)
    rows = {f"{name}_down": owner.config.integer("hyper_connection.low_rank", least=1), f"{name}_inject": count}
    narrow, *gains = (part * (1 / count) for part in linears(owner, f"{name}_down_inject", rows, x, parts))
    gates = apply("sigmoid", owner.linear(f"{name}_up", apply("silu", narrow), x.size))
    return [summed(x * gates) * (1 / count), *gains]


def _through(layer: Layer, name: str, streams: Value, block: Callable[[Layer, Value], Value]) -> Value:
    (x, gains), count = _read(layer, name, streams, 2), streams.head_count
    return streams + block(layer, x).repeated(count) * (apply("sigmoid", gains) * 2).heads(count)


def _attention(layer: Layer, x: Value) -> Value:
    if not (segment := layer.config.integers("attention.compress_ratios", 0, most=index.LONGEST_SEGMENT)[layer.index]):
        return gated_attention(layer, x)
    (heads, width), rope = index.index_shape(layer), rotary(layer, adjacent=False)
    queries = rope(layer.norm("indexer.q_norm", layer.linear("indexer.q_proj", x, heads * width).heads(heads)))
    keys = layer.norm("indexer.k_norm", pool(layer.linear("indexer.k_proj", x, width), segment))
    return gated_attention(
        layer, x, rank(queries, rope.shifted(1 - segment)(keys), None, index.budget(layer, segment), segment)
    )


def _from_ngrams(layer: Layer, streams: Value) -> Value:
    """Each stream takes the looked-up value as far as it agrees with its key."""
    config, count, width = layer.config, streams.head_count, streams.width
    longest, taps = (
        config.integer("ple.ngram_size", least=2, most=EARLIER + 1),
        config.integer("ple.conv_kernel", least=1, most=64),
    )
    found = _look_up(layer, longest)
    keys = layer.norm("ple_norm_key", layer.linear("ple_key", found, streams.size).heads(count))
    agreement = total(keys * layer.norm("ple_norm_query", streams)) * width**-0.5
    y = layer.linear("ple_value", found, width).repeated(count) * apply("sigmoid", apply("root", agreement))
    dilated = np.zeros((y.size, (taps - 1) * longest + 1), np.float32)
    dilated[:, ::longest] = layer.vector("ple_conv1d", y.size * taps).reshape(-1, taps)
    return y + convolve(layer.norm("ple_norm_conv", y), dilated)


def _look_up(layer: Layer, longest: int) -> Value:
    config, graph, each = layer.config, layer.graph, layer.config.integer("ple.heads_per_ngram", least=1, most=1024)
    heads, table = (longest - 1) * each, layer.network.matrix("per_layer_token_embd", None, None, tall=True)
    counts = config.listed("ple.head_vocab_sizes", heads, least=1)[:heads]
    firsts = config.listed("ple.head_offsets", heads)[:heads]
    if (needed := max(map(sum, zip(counts, firsts, strict=True)))) > table.rows:
        raise ModelError(f"{table.name} has {table.rows} rows; the metadata implies {needed}")
    rules = graph.constant(np.array([np.arange(heads) // each + 2, counts, firsts]).T, np.uint64)
    multipliers = np.array(config.listed("ple.layer_multipliers", longest, most=(1 << 64) - 1), np.uint64)
    inputs, boundary = (
        (rules, graph.constant(multipliers, np.uint64).repeated(heads)),
        config.integer("ple.eos_token_id"),
    )
    return graph.record(
        Kind.EMBED, inputs, heads, table.columns, matrices=(table,), boundary=boundary, by_position=False
    ).named("ngrams")


def index_rows(weight: Weight, s: Settings, of_keys: bool) -> Weight:
    size = s.count("indexer_n_heads") * s.count("indexer_head_dim")
    return weight.rows(slice(size, None) if of_keys else slice(size))


_GATES = {"attn_hyper_connection": "hc_attn", "mlp_hyper_connection": "hc_ffn", "hyper_connection_mixer": "output_hc"}
_GATES |= {"mtp.hyper_connection_mixer": "nextn.hc_head"}
_MATRICES = {"input_mix_weight_down": "down", "input_mix_weight_up": "up", "block_inject_weight": "inject"}
_NORMS = {f"{gate}.hc_norm": f"{name}_norm" for gate, name in _GATES.items()}
_NORMS |= {f"ple.norm_{part}": f"ple_norm_{part}" for part in ("key", "query", "conv")}
_NORMS |= {f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"}
TENSORS: Names = {
    **HYBRID_DECODER,
    **{name: {target: plus_one} for name, target in _NORMS.items()},
    **{f"{gate}.{matrix}": f"{name}_{part}" for gate, name in _GATES.items() for matrix, part in _MATRICES.items()},
    "self_attn.indexer.index_qk_proj": {
        f"indexer.{part}_proj": partial(index_rows, of_keys=part == "k") for part in "qk"
    },
    "eh_proj": "nextn.eh_proj",
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    "ple.conv1d": {"ple_conv1d": lambda weight, s: weight.computed(lambda taps: taps[:, 0])},
    "ngram_table": "per_layer_token_embd.weight",
}
_HASHING = {"layer_multipliers": "layer_multipliers", "ngram_heads_offsets": "head_offsets"}
_HASHING |= {"ngram_heads_vocab_sizes": "head_vocab_sizes"}


def regroup(weights: dict[str, Weight], s: Settings) -> Settings:
    """The table of n-grams is published in shards, and the constants of its hashes as tensors."""
    join_projections(weights, s, "mtp.fc_embedding", "mtp.fc_hidden")
    shards, constants, factor = {}, {}, 1.0
    for name in [name for name in weights if ".ple_embedding." in name]:
        if match := re.search(r"\.ngram_embedding\.(?:shard_([0-9]{1,9})\.)?weight$", name):
            shards[int(match[1] or 0)] = weights.pop(name)
        elif name.endswith(".weight_scale"):
            factor = float(weights.pop(name).values()[0, 0])
        elif key := _HASHING.get(name.rpartition(".")[2]):
            constants[f"ple.{key}"] = whole_numbers(weights.pop(name)).astype(np.uint64).ravel()
    if not shards:
        return s
    if sorted(shards) != list(range(len(shards))) or len(constants) < len(_HASHING):
        raise ModelError(f"{s.path.parent} lacks a part of the table of n-grams, or a constant of its hashes")
    table = weights["ngram_table"] = joined([shards[number] for number in sorted(shards)], factor)
    return s.but(hashing=constants | {"embedding_length_per_layer_input": table.width})


def keys(s: Settings) -> Keys:
    s.expect(indexer_kv_heads=1, output_gate_type=("sigmoid", "silu", "swish"))
    found, hashing = hybrid_keys(s.but(norm_topk_prob=None, output_gate_type=None)), s.counts("ple_layer_ids", [])
    if len(hashing) > 1:
        raise ModelError(f"{s.path}: ple_layer_ids is {hashing}; a GGUF file can express only one such layer")
    found |= {
        # llama.cpp has no such keys, and always computes what their absence means.
        "ssm.silu_gate": s.text("output_gate_type", default="silu") != "sigmoid" or None,
        "expert_weights_norm": None if s.flag("norm_topk_prob", True) else False,
        "hyper_connection.count": s.count("hc_count"),
        "hyper_connection.low_rank": s.count("hc_lowrank"),
        "attention.indexer.head_count": s.count("indexer_n_heads"),
        "attention.indexer.key_length": s.count("indexer_head_dim"),
        "attention.indexer.top_k": s.count("indexer_budget"),
        "attention.compress_ratios": [
            0 if recurs else s.count("indexer_compress_ratio") for recurs in found["attention.recurrent_layers"]
        ],
    }
    if not hashing:
        return found
    ends = s.counts("eos_token_id") if isinstance(s.values.get("eos_token_id"), list) else [s.count("eos_token_id")]
    return {
        **found,
        **s.section("hashing").values,
        "ple.layers": [hashing[0] - 1],
        "ple.ngram_size": s.count("ngram_size"),
        "ple.heads_per_ngram": s.count("heads_per_ngram"),
        "ple.conv_kernel": s.count("ple_conv_kernel_size"),
        "ple.eos_token_id": ends[0] if ends else None,
        "ple.image_token_id": s.count("image_token_id", default=None),
    }


FAMILIES = [
    Family(
        "qwen4exp",
        qwen4,
        tuple(f"Qwen4{kind}For{use}" for kind in ("Moe", "", "Exp") for use in ("ConditionalGeneration", "CausalLM")),
        keys,
        TENSORS,
        rename=after_layers,
        draft_block=_draft_block,
        drafts_before_norm=True,
        regroup=regroup,
        splitting_rule="qwen35",
    )
]
