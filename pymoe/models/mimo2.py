"""MiMo-V2: sliding layers with sinks between full ones, narrower values than keys, and a sigmoid router."""

from pymoe.checkpoints.names import DECODER, Keys, Names, decoder_keys, router_keys
from pymoe.checkpoints.settings import Settings
from pymoe.graph.attention import EVERYTHING
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import attention, sliding
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.network import Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family


def mimo2(net: Network) -> Value:
    router = Router("sigmoid", scale=net.config.real("expert_weights_scale", 1) or 1)
    h, value_scale = net.embed(), net.config.real("attention.value_scale", 1) or 1
    for layer in net.layers():
        rope, window = (
            rotary(layer, adjacent=False, local=layer.is_local()),
            sliding(layer) if layer.is_local() else EVERYTHING,
        )
        h = h + attention(layer, layer.norm("attn_norm", h), rope, window) * value_scale
        h = (h + feed_forward(layer, layer.norm("ffn_norm", h), router)).named("out")
    return net.logits(h)


TENSORS: Names = {**DECODER, "self_attn.attention_sink_bias": "attn_sinks.weight"}


def keys(s: Settings) -> Keys:
    s.expect(
        swa_head_dim=s.head_size, swa_num_attention_heads=s.heads, n_group=1, norm_topk_prob=True, attention_bias=False
    )
    slides = s.per_layer("hybrid_layer_pattern", 0, 1)
    heads = [s.count("num_key_value_heads"), s.count("swa_num_key_value_heads")]
    return {
        **decoder_keys(s.but(rms_norm_eps=s.real("layernorm_epsilon", "rms_norm_eps"))),
        **router_keys(s),
        "attention.head_count_kv": [heads[is_local] for is_local in slides],
        "attention.value_length": s.count("v_head_dim"),
        "attention.value_scale": s.real("attention_value_scale", default=None),
        "attention.sliding_window": s.count("sliding_window"),
        "attention.sliding_window_pattern": slides,
        "rope.freq_base_swa": s.real("swa_rope_theta"),
    }


def without_draft(name: str, _: Settings) -> str:
    return "" if name.startswith("mtp.") else name


FAMILIES = [Family("mimo2", mimo2, ("MiMoV2FlashForCausalLM",), keys, TENSORS, rename=without_draft)]
