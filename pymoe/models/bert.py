"""Encoders, which read a text both ways: BERT, XLM-RoBERTa, and Nomic's, which has RoPE and may have experts."""

import re
from dataclasses import replace

import numpy as np

from pymoe.checkpoints.names import Keys, Names
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import F32, Weight
from pymoe.graph.attention import attend_all
from pymoe.graph.functions import apply, clamp, matmul
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import merge, project
from pymoe.models.blocks.experts import Router, dense, routed
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family

#: A sequence's values must all be in memory at once.
MOST_TOKENS = 1 << 16
_USUAL_SIZE = 2  # of a value after LayerNorm


def bert(net: Network) -> Value:
    h, length = net.embed(), net.config.integer("context_length", least=1, most=MOST_TOKENS)
    if "token_types" in net:
        h = h + net.table("token_types", net.width)[0]
    if has_positions := net.config.architecture == "bert":
        positions = net.table("position_embd", net.width)
        h = h + net.embed(Matrix("position_embd", F32, positions.view(np.uint8)[None]), by_position=True)
        length = len(positions)
    net.graph.whole_sequence, h = length, net.layer_norm("token_embd_norm", h)
    for layer in net.layers():
        if is_fine := net.config.flag("outliers_apart", False) and has_positions and "attn_q" in layer:
            q, k, v = (_with_outliers_apart(layer, f"attn_{part}", h).heads(layer.heads) for part in "qkv")
        else:
            q, k, v = project(layer, h)
        if not has_positions:
            q, k = map(rotary(layer, adjacent=False), (q, k))
        h = layer.layer_norm("attn_output_norm", h + merge(layer, attend_all(q, k, v).named("attn_heads")))
        if is_fine and "ffn_gate" not in layer:
            y = layer.linear("ffn_down", apply("exact_gelu", _with_outliers_apart(layer, "ffn_up", h)), h.size)
        else:
            y = _feed_forward(layer, h)
        h = layer.layer_norm("layer_output_norm", h + y).named("out")
    return h.named("output_norm")


def _with_outliers_apart(layer: Layer, name: str, x: Value) -> Value:
    """A product in two parts, each rounded to int8 by itself.

    BERT's first and last tokens have a few values a hundred times the usual, which leave their neighbours few bits.
    """
    matrix, usual = layer.matrix(name, None, x.size), clamp(x, -_USUAL_SIZE, _USUAL_SIZE)
    return matmul(matrix, usual) + matmul(replace(matrix, bias=None), x + usual * -1)


def _feed_forward(layer: Layer, x: Value) -> Value:
    if "ffn_gate_inp" not in layer:
        return dense(layer, x, "swiglu" if "ffn_gate" in layer else "exact_gelu")
    y = routed(layer, x, Router.from_keys(layer.config, "softmax"), "exact_gelu")
    return y + layer.vector("ffn_exps.bias", x.size) if "ffn_exps.bias" in layer else y


def _first_position(s: Settings) -> int:
    """RoBERTa counts positions from after its padding token's id."""
    return s.count("pad_token_id", default=1) + 1 if "roberta" in s.text("model_type", default="") else 0


def _by_expert(weight: Weight, s: Settings) -> Weight:
    return replace(weight.divided(s.experts), shape=(s.experts, weight.height // s.experts, weight.width))


TENSORS: Names = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.position_embeddings": {"position_embd": lambda w, s: w.rows(slice(_first_position(s), None))},
    "embeddings.LayerNorm": "token_embd_norm",
    **{f"attention.self.{part}": f"attn_{part[0]}" for part in ("query", "key", "value")},
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
    **dict.fromkeys(("pooler.dense", "classifier.dense"), "cls"),
    **dict.fromkeys(("classifier", "classifier.out_proj"), "cls.output"),
}
NOMIC_TENSORS: Names = {
    **TENSORS,
    "emb_ln": "token_embd_norm",
    "attn.Wqkv": "attn_qkv",
    "attn.out_proj": "attn_output",
    "norm1": "attn_output_norm",
    "norm2": "layer_output_norm",
    **dict.fromkeys(("mlp.fc1", "mlp.fc11"), "ffn_up"),
    "mlp.fc12": "ffn_gate",
    "mlp.fc2": "ffn_down",
    "mlp.router.layer": "ffn_gate_inp",
    "mlp.experts": "ffn_exps",
    "mlp.experts.mlp.w1": {"ffn_up_exps.weight": _by_expert},
    "mlp.experts.mlp.w2": {"ffn_down_exps.weight": lambda weight, s: _by_expert(weight, s).transposed()},
}
_NOMIC_NAMES = {"n_layer": "num_hidden_layers", "n_head": "num_attention_heads", "n_embd": "hidden_size"}
_NOMIC_NAMES |= {"n_inner": "intermediate_size", "n_positions": "max_position_embeddings"}
_NOMIC_NAMES |= {"rotary_emb_base": "rope_theta", "layer_norm_epsilon": "layer_norm_eps"}


def rename(name: str, s: Settings) -> str:
    """Drop what only pre-training uses, and the pooler unless a classifier reads it."""
    name = re.sub(r"^encoder\.layers?\.", "layers.", name.removeprefix("bert.").removeprefix("roberta."))
    name = name.replace(".gamma", ".weight").replace(".beta", ".bias")
    classifies = "SequenceClassification" in str(s.entries("architectures"))
    is_unused = name.startswith(("cls.", "lm_head.")) or name.endswith(("_ids", ".inv_freq"))
    return "" if is_unused or (name.startswith("pooler.") and not classifies) else name


def _encoder_keys(s: Settings) -> Keys:
    return {
        "block_count": s.layers,
        "context_length": s.count("max_position_embeddings") - _first_position(s),
        "embedding_length": s.count("hidden_size"),
        "feed_forward_length": s.count("intermediate_size"),
        "attention.head_count": s.heads,
        "attention.layer_norm_epsilon": s.real("layer_norm_eps", default=1e-12),
        "attention.causal": False,
    }


def keys(s: Settings) -> Keys:
    s.expect(hidden_act="gelu", position_embedding_type="absolute", is_decoder=False)
    return _encoder_keys(s)


def nomic_keys(s: Settings) -> Keys:
    s.expect(prenorm=False, causal=False, use_rms_norm=False, norm_mlp=False, parallel_block=False)
    s.expect(rotary_emb_fraction=1, rotary_emb_interleaved=False, rotary_emb_scale_base=None, num_shared_experts=0)
    s.expect(activation_function="gelu" if s.experts else "swiglu")
    s.rope.expect(rope_type=("default", "dynamic"))
    own = _encoder_keys(s)
    return own | {
        # Only beyond its trained length does it stretch RoPE.
        "context_length": min(own["context_length"], s.count("max_trained_positions", default=2048)),
        "rope.freq_base": s.rope.real("rope_theta", default=1000),
        "expert_count": s.experts or None,
        "expert_used_count": s.count("moe_top_k") if s.experts else None,
        "expert_weights_norm": s.flag("moe_normalize_expert_weights", False) or None,
        "moe_every_n_layers": s.count("moe_every_n_layers") if s.experts else None,
    }


def _nomic_settings(s: Settings) -> Settings:
    own = s.but(**{ours: s.values[theirs] for theirs, ours in _NOMIC_NAMES.items() if theirs in s})
    return own if s.count("moe_every_n_layers", default=0) else own.but(num_experts=None)


CLASSES = tuple(
    stem + task for stem in ("Bert", "XLMRoberta") for task in ("Model", "ForMaskedLM", "ForSequenceClassification")
)
_NOMIC = Family(
    "nomic-bert", bert, ("NomicBertModel",), nomic_keys, NOMIC_TENSORS, _nomic_settings, rename, is_encoder=True
)
FAMILIES = [
    Family("bert", bert, CLASSES, keys, TENSORS, rename=rename, is_encoder=True),
    _NOMIC,
    replace(_NOMIC, architecture="nomic-bert-moe", fits=lambda s: bool(s.count("moe_every_n_layers", default=0))),
]
