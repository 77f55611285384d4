"""Qwen2-MoE, Qwen3-MoE and OLMoE: standard decoders, whose names alone say whether the router renormalises."""

from functools import partial

from pymoe.convert.family import DECODER, Family, Keys, decoder_keys
from pymoe.convert.settings import Settings


def keys(s: Settings, renormalises: bool) -> Keys:
    s.expect(norm_topk_prob=renormalises, clip_qkv=None, use_sliding_window=False)
    s.expect(mlp_only_layers=[], decoder_sparse_step=1)
    return decoder_keys(s) | {
        "expert_shared_feed_forward_length": s.count("shared_expert_intermediate_size", default=None)
    }


FAMILIES = [
    Family("qwen2moe", ("Qwen2MoeForCausalLM",), partial(keys, renormalises=False), DECODER),
    Family("qwen3moe", ("Qwen3MoeForCausalLM",), partial(keys, renormalises=True), DECODER),
    Family("olmoe", ("OlmoeForCausalLM",), partial(keys, renormalises=False), DECODER),
]
