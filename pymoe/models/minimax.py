"""MiniMax-M2: queries and keys are normalised over all heads at once; partial RoPE, and a sigmoid router."""

from functools import partial

from pymoe.checkpoints.names import DECODER, MIXTRAL_EXPERTS, Keys, Names, decoder_keys
from pymoe.checkpoints.settings import Settings
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import merge, mix, normalized_together, project
from pymoe.models.blocks.decoder import stacked
from pymoe.models.blocks.experts import Router, routed
from pymoe.models.blocks.network import Layer
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family


def _block(layer: Layer, h: Value) -> Value:
    rope, router = rotary(layer, adjacent=False), Router.from_keys(layer.config, renormalize=True)
    q, k, v = project(layer, layer.norm("attn_norm", h))
    q, k = map(rope, normalized_together(layer, q, k))
    h = h + merge(layer, mix(layer, q, k, v))
    return (h + routed(layer, layer.norm("ffn_norm", h), router)).named("out")


TENSORS: Names = {**DECODER, **MIXTRAL_EXPERTS, "block_sparse_moe.e_score_correction_bias": "exp_probs_b.bias"}


def keys(s: Settings) -> Keys:
    s.expect(scoring_func="sigmoid", qk_norm_type="per_layer")
    keys = decoder_keys(s) | {"expert_feed_forward_length": s.count("intermediate_size"), "expert_gating_func": 2}
    return keys | ({"rope.dimension_count": s.count("rotary_dim")} if "rotary_dim" in s else {})


FORWARD = partial(stacked, _block)
FAMILIES = [Family("minimax-m2", FORWARD, ("MiniMaxM2ForCausalLM",), keys, TENSORS, splitting_rule="minimax-m2")]
