"""DeepSeek V4: four residual streams, and attention over a short window together with pooled segments of positions."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from pymoe.checkpoints.names import Keys, Names, decoder_keys, numbered
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight, integers
from pymoe.files.config import Config
from pymoe.files.model_file import Tensor
from pymoe.graph.attention import attend, pool, remember
from pymoe.graph.functions import Rope, matmul, rms
from pymoe.graph.values import Value
from pymoe.graph.window import Window
from pymoe.models.blocks import index
from pymoe.models.blocks.attention import sliding
from pymoe.models.blocks.drafts import DRAFT_HEAD, after_layers, join_projections
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.latent import narrow_queries
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.blocks.streams import STREAM_PARTS, STREAMS, read, spread, stream_keys, through
from pymoe.models.family import Family, Variant

#: Runs of this length overlap, and an index picks among them. All longer ones are read.
SHORT_SEGMENT = 4


def deepseek4(net: Network) -> Value:
    streams = spread(net)
    for layer in net.layers():
        streams = _block(layer, streams)
    return net.logits(read(net, "output_hc", streams)[0])


def _block(layer: Layer, streams: Value) -> Value:
    layer.ignore("exp_probs_b_vl")  # for the tokens of images
    segments = layer.config.listed("attention.compress_ratios", layer.index + 1, most=index.LONGEST_SEGMENT)
    router = Router.from_keys(layer.config, "sqrt_softplus")
    streams = through(layer, "attn", streams, partial(_attention, layer, segments[layer.index]))
    experts = partial(feed_forward, layer, router=router, activation="clamped_glu", clamps_all=True)
    return through(layer, "ffn", streams, experts).named("out")


def _draft_block(layer: Layer, streams: Value) -> Value:
    """A head in a file of its own brings its own `output_hc`. One inside the model's file has only the model's."""
    return layer.draft_norm(read(layer.network, "output_hc", _block(layer, streams))[0])


def _attention(layer: Layer, segment: int, x: Value) -> Value:
    """Each entry is both key and value, so the answer is turned back by the query's angles."""
    heads, width, narrow = layer.heads, layer.head_width, narrow_queries(layer, x)
    base = "attention.compress_rope_freq_base" if segment else "rope.freq_base"
    rope = replace(rotary(layer, adjacent=True, scaled=bool(segment), base=base), magnitude=1, at_end=True)
    q = rope(rms(layer.linear("attn_q_b", narrow, heads * width).heads(heads), layer.network.epsilon))
    entry = rope(layer.norm("attn_kv_a_norm", layer.linear("attn_kv", x, width)))
    near, sinks = (
        remember(entry, width, sliding(layer), "gather" if segment else "attend"),
        layer.vector("attn_sinks", heads),
    )
    if segment:
        far = remember(_pooled(layer, "attn", x, width, segment, rope), width, Window(stride=segment), "gather")
        picks = None
        if segment == SHORT_SEGMENT:
            keys = _pooled(layer, "indexer", x, index.index_shape(layer)[1], segment, rope)
            picks = index.pick(layer, x, narrow, keys, rope, index.budget(layer), segment)
        y = attend(q, far, width**-0.5, sinks, picks, near)
    else:
        y = attend(q, near, width**-0.5, sinks)
    y = replace(rope, frequencies=tuple(-frequency for frequency in rope.frequencies))(y).named("attn_heads")
    groups, rank = (layer.config.integer(f"attention.output_{key}", least=1) for key in ("group_count", "lora_rank"))
    first = layer.matrix("attn_output_a", groups * rank, y.heads(groups).width, biased=False)
    return layer.linear("attn_output_b", matmul(first.in_groups(groups), y), x.size)


def _pooled(layer: Layer, owner: str, x: Value, width: int, segment: int, rope: Rope) -> Value:
    """It is turned as the first position of its segment."""
    name, heads = f"{owner}_compressor", 2 if segment == SHORT_SEGMENT else 1
    values, gates = (layer.linear(f"{name}_{part}", x, heads * width).heads(heads) for part in ("kv", "gate"))
    pooled = pool(values, segment, gates, layer.vector(f"{name}_ape", segment * heads * width))
    return rope.shifted(1 - segment)(layer.norm(f"{name}_norm", pooled))


TENSORS: Names = {
    **STREAMS,
    **DRAFT_HEAD,
    **{f"hc_head_{part}": f"output_hc_{part}.weight" for part in STREAM_PARTS},
    "embed": "token_embd",
    "norm": "output_norm",
    "head": "output",
    "attn_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "attn.attn_sink": "attn_sinks.weight",
    "attn.wq_a": "attn_q_a",
    "attn.wq_b": "attn_q_b",
    "attn.q_norm": "attn_q_a_norm",
    "attn.wkv": "attn_kv",
    "attn.kv_norm": "attn_kv_a_norm",
    "attn.wo_a": "attn_output_a",
    "attn.wo_b": "attn_output_b",
    "attn.indexer.wq_b": "indexer.attn_q_b",
    "attn.indexer.weights_proj": "indexer.proj",
    **{
        f"{path}.compressor.{part}": f"{owner}_compressor_{name}"
        for path, owner in {"attn": "attn", "attn.indexer": "indexer"}.items()
        for part, name in {"ape": "ape.weight", "wkv": "kv", "wgate": "gate", "norm": "norm"}.items()
    },
    "ffn.gate": "ffn_gate_inp",
    "ffn.selection": "exp_probs_b",
    "ffn.gate.tid2eid": "ffn_gate_tid2eid.weight",
    **numbered("ffn.experts.*", "_exps"),
    **numbered("ffn.shared_experts", "_shexp"),
}
#: GGUF has no place for the head's own `hc_head`.
_OF_THE_HEAD = re.compile(r"mtp\.0\.(attn|ffn|hc_attn|hc_ffn|[eh]_proj|[eh]?norm)")


#: transformers saves these under other names than the published checkpoints have.
_SAVED_NAMES = {"embed_tokens.": "embed.", "hc_head.hc_": "hc_head_", ".attn.norm.": ".attn.kv_norm."}


def complete(s: Settings) -> Settings:
    """transformers saves a config in another form than the published one."""
    if "compress_ratios" in s:
        return s
    segments = {"sliding_attention": 0} | s.section("compress_rates").values
    return s.but(
        compress_ratios=[segments[kind] for kind in s.per_layer("layer_types", *segments)],
        num_hash_layers=s.entries("mlp_layer_types").count("hash_moe"),
        rope_parameters=s.rope.section("compress").values | {"rope_theta": s.real("rope_theta")},
    )


def rename(name: str, s: Settings) -> str:
    for saved, published in _SAVED_NAMES.items():
        name = name.replace(saved, published)
    if name.startswith("mtp."):
        if not _OF_THE_HEAD.match(name):
            return ""
        name = after_layers(name.replace("mtp.0.norm.", "mtp.0.shared_head.norm."), s)
    if match := re.fullmatch(r"layers\.([0-9]{1,9})\.ffn\.gate\.bias", name):
        return "" if int(match[1]) < s.count("num_hash_layers") else name.replace(".gate.", ".selection.")
    return "" if name.startswith(("aligner.", "image_")) or name.endswith(".bias_vl") else name


def regroup(weights: dict[str, Weight], s: Settings) -> Settings:
    join_projections(weights, s, "e_proj", "h_proj")
    if f"layers.{s.layers}.eh_proj.weight" not in weights:  # DSpark, another kind of drafter, is under `mtp.` too
        for name in [name for name in weights if name.startswith(f"layers.{s.layers}.")]:
            del weights[name]
    weights |= {name: integers(weight) for name, weight in weights.items() if name.endswith(".tid2eid")}
    return s


def keys(s: Settings) -> Keys:
    s.expect(scoring_func="sqrtsoftplus", num_key_value_heads=1)
    segments = s.counts("compress_ratios")
    return {
        **decoder_keys(s),
        **stream_keys(s),
        **index.index_settings(s),
        "embedding_length_out": s.count("hidden_size") * s.count("hc_mult"),
        "rope.dimension_count": s.count("qk_rope_head_dim"),
        "attention.q_lora_rank": s.count("q_lora_rank"),
        "attention.sliding_window": s.count("sliding_window"),
        "attention.output_group_count": s.count("o_groups"),
        "attention.output_lora_rank": s.count("o_lora_rank"),
        "attention.compress_ratios": segments + [0] * (s.blocks - len(segments)),
        "attention.compress_rope_freq_base": s.real("compress_rope_theta"),
        "hash_layer_count": s.count("num_hash_layers"),
        "expert_gating_func": 4,
        "expert_shared_count": s.count("n_shared_experts"),
        "expert_weights_norm": s.flag("norm_topk_prob"),
        "expert_weights_scale": s.real("routed_scaling_factor"),
    }


def _lacks_draft_block(config: Config, tensors: Mapping[str, Tensor]) -> bool:
    return f"blk.{config.layer_count}.nextn.eh_proj.weight" not in tensors


#: Some files state a draft block that is neither in them nor in their `block_count`.
HEAD_ELSEWHERE = Variant(applies=_lacks_draft_block, keys={"nextn_predict_layers": None})
CLASSES = ("DeepseekV4ForCausalLM",)
FAMILIES = [
    Family(
        "deepseek4",
        deepseek4,
        CLASSES,
        keys,
        TENSORS,
        complete=complete,
        rename=rename,
        draft_block=_draft_block,
        drafts_before_norm=True,
        regroup=regroup,
        variants=(HEAD_ELSEWHERE,),
        splitting_rule="joyai-llm",
    )
]
