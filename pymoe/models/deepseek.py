"""DeepSeek-V2 and V3: latent attention, and shared experts beside the routed ones."""

from functools import partial

from pymoe.checkpoints.names import DECODER, Keys, Names, decoder_keys, router_keys
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight, stack
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import merge
from pymoe.models.blocks.experts import Router, dense, routed, shared
from pymoe.models.blocks.latent import latent_attention
from pymoe.models.blocks.network import Network
from pymoe.models.family import Family


def deepseek(net: Network) -> Value:
    h = net.embed()
    for layer in net.layers():
        h = h + merge(layer, latent_attention(layer, layer.norm("attn_norm", h)))
        x = layer.norm("ffn_norm", h)
        if layer.index < net.config.integer("leading_dense_block_count", 0):
            y = dense(layer, x)
        else:
            y = routed(layer, x, Router.from_keys(net.config, sigmoid="exp_probs_b.bias" in layer)) + shared(layer, x)
        h = (h + y).named("out")
    return net.logits(h)


def head_parts(expansion: Weight, s: Settings, keys: bool) -> Weight:
    """Each head's rows of the matrix that expands the latent: first those of its key, then those of its value."""
    key_size, value_size = s.count("qk_nope_head_dim"), s.count("v_head_dim")
    if expansion.height != s.heads * (key_size + value_size):
        raise ValueError("the heads do not add up")
    offset, size = (0, key_size) if keys else (key_size, value_size)
    starts = range(offset, expansion.height, key_size + value_size)
    return stack([expansion.rows(slice(start, start + size)) for start in starts])


TENSORS: Names = {
    **DECODER,
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": {
        "attn_k_b": lambda weight, s: head_parts(weight, s, keys=True).transposed(),
        "attn_v_b": lambda weight, s: head_parts(weight, s, keys=False),
    },
}


def keys(s: Settings, scoring: str = "sigmoid") -> Keys:
    s.expect(moe_layer_freq=1, rope_interleave=True)
    rank, rotated = s.count("kv_lora_rank"), s.count("qk_rope_head_dim")
    if mscale := s.rope.real("mscale_all_dim", default=0):
        s.rope.expect(mscale=mscale)
    if s.text("topk_method", default="") == "greedy":
        s = s.but(n_group=1, topk_group=1)
    return {
        **decoder_keys(s),
        **router_keys(s, scoring),
        "expert_shared_count": s.count("n_shared_experts", "num_shared_experts", default=0),
        "attention.q_lora_rank": s.count("q_lora_rank", default=0),
        "attention.kv_lora_rank": rank,
        "attention.key_length_mla": s.count("qk_nope_head_dim") + rotated,
        "attention.value_length_mla": s.count("v_head_dim"),
        # These three describe the cache, which has one head.
        "attention.head_count_kv": 1,
        "attention.key_length": rank + rotated,
        "attention.value_length": rank,
        "rope.dimension_count": rotated,
        "rope.scaling.yarn_log_multiplier": 0.1 * mscale or None,
    }


FAMILIES = [
    Family("deepseek2", deepseek, ("DeepseekV2ForCausalLM",), partial(keys, scoring="softmax"), TENSORS),
    Family("deepseek2", deepseek, ("DeepseekV3ForCausalLM",), keys, TENSORS),
]
