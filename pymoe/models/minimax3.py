"""MiniMax-M3: each group of heads reads the blocks of positions that its own head of an index picks."""

from functools import partial, reduce

from pymoe.checkpoints.names import (
    DECODER,
    MIXTRAL_EXPERTS,
    Keys,
    decoder_keys,
    leading_dense_layers,
    with_offset_norms,
)
from pymoe.checkpoints.settings import Settings
from pymoe.errors import ModelError
from pymoe.graph.attention import attend, rank_blocks, remember
from pymoe.graph.functions import Rope, join
from pymoe.graph.values import Value
from pymoe.models.blocks import index
from pymoe.models.blocks.attention import attention, merge, normalized, project
from pymoe.models.blocks.decoder import stacked
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.network import Layer
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family, Variant

LIMIT = 7.0


def _block(layer: Layer, h: Value) -> Value:
    is_sparse = index.has_index(layer, layer.index >= layer.config.integer("leading_dense_block_count", 0))
    mixer = _sparse_attention if is_sparse else attention
    h = h + mixer(layer, layer.norm("attn_norm", h), rotary(layer, adjacent=False))
    y = feed_forward(layer, layer.norm("ffn_norm", h), Router.from_keys(layer.config), "shifted_glu", clamps_all=True)
    return (h + y).named("out")


def _sparse_attention(layer: Layer, x: Value, rope: Rope) -> Value:
    """Each KV head has a cache of its own, since its picks are its own. A token's own block is one of `top_k`."""
    config, (groups, width) = layer.config, index.index_shape(layer)
    q, k, v = project(layer, x)
    q, k = map(rope, normalized(layer, q, k))
    for key, value in {"head_count": k.head_count, "local_blocks": 1}.items():
        if (found := config.integer(f"attention.indexer.{key}")) != value:
            raise ModelError(f"{config.full_key(f'attention.indexer.{key}')} is {found}; expected {value}")
    raters = rope(layer.norm("indexer.q_norm", layer.linear("indexer.q_proj", x, groups * width).heads(groups)))
    rated = rope(layer.norm("indexer.k_norm", layer.linear("indexer.k_proj", x, width)))
    most = config.integer("attention.indexer.top_k", least=2, most=1024) - 1
    answers = []
    for group, picks in enumerate(rank_blocks(raters, rated, most, config.integer("attention.indexer.block_size"))):
        queries = q.heads(groups).head(group).heads(q.head_count // groups)
        cache = remember(k.head(group), v.head(group), reader="gather")
        answers.append(attend(queries, cache, q.width**-0.5, picks=picks).heads(1))
    return merge(layer, reduce(join, answers).heads(q.head_count).named("attn_heads"))


TENSORS = with_offset_norms(
    {
        **DECODER,
        **MIXTRAL_EXPERTS,
        "block_sparse_moe.e_score_correction_bias": "exp_probs_b.bias",
        **{f"block_sparse_moe.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
        **{f"self_attn.index_{name}": f"indexer.{name}" for name in ("q_proj", "k_proj", "q_norm", "k_norm")},
    }
)
#: By GGUF's key: the published name, under `sparse_attention_config`, and the one that transformers saves.
_INDEX_SETTINGS = {
    "head_count": ("sparse_num_index_heads", "index_n_heads"),
    "key_length": ("sparse_index_dim", "index_head_dim"),
    "top_k": ("sparse_topk_blocks", "index_topk_blocks"),
    "block_size": ("sparse_block_size", "index_block_size"),
    "local_blocks": ("sparse_local_block", "index_local_blocks"),
}


def complete(s: Settings) -> Settings:
    """Published configs list the kinds of layer as flags, where transformers saves names."""
    s = s.but(**s.section("sparse_attention_config").values)
    kinds = {
        "layer_types": ("sparse_attention_freq", "full_attention", "indexed_attention"),
        "mlp_layer_types": ("moe_layer_freq", "dense", "sparse"),
    }
    for name, (flags, off, on) in kinds.items():
        if name not in s and flags in s:
            s = s.but(**{name: [on if flag else off for flag in s.per_layer(flags, 0, 1)]})
    return s


def keys(s: Settings) -> Keys:
    s.expect(hidden_act=("swigluoai", "silu"), swiglu_alpha=1.702, swiglu_limit=LIMIT, attention_output_gate=False)
    s.expect(use_gemma_norm=True, scoring_func="sigmoid", qk_norm_type="per_head", sparse_score_type="max")
    s.expect(sparse_init_block=0, sparse_local_block=1, index_local_blocks=1)
    kinds = s.per_layer("layer_types", "full_attention", "indexed_attention")
    return {
        **decoder_keys(s.but(hidden_act=None)),
        **{f"attention.indexer.{key}": s.count(*names) for key, names in _INDEX_SETTINGS.items()},
        "attention.indexer.types": [kind != "full_attention" for kind in kinds],
        "feed_forward_length": s.count("dense_intermediate_size"),
        "leading_dense_block_count": leading_dense_layers(s),
        "expert_feed_forward_length": s.count("intermediate_size"),
        "expert_shared_count": s.count("n_shared_experts", default=1),
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": s.real("routed_scaling_factor"),
    }


FAMILIES = [
    Family(
        "minimax-m3",
        partial(stacked, _block),
        ("MiniMaxM3SparseForConditionalGeneration", "MiniMaxM3SparseForCausalLM", "MiniMaxM3VLForCausalLM"),
        keys,
        TENSORS,
        complete,
        lambda name, s: "" if name.startswith("patch_merge_mlp.") else name,
        variants=(Variant(defaults={"swiglu_clamp_exp": LIMIT}),),
        splitting_rule="minimax-m2",
    )
]
