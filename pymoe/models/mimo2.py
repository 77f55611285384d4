"""MiMo-V2: sliding layers with sinks between full ones, narrower values than keys, and a sigmoid router."""

from pymoe.checkpoints.names import DECODER, Keys, Names, decoder_keys, router_keys, sliding_layers
from pymoe.checkpoints.settings import Settings
from pymoe.graph.attention import EVERYTHING
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import attention, sliding
from pymoe.models.blocks.decoder import stacked
from pymoe.models.blocks.drafts import DRAFT_HEAD, after_layers
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family


def mimo2(net: Network) -> Value:
    return stacked(_block, net)


def _block(layer: Layer, h: Value) -> Value:
    config, is_local = layer.config, layer.is_local()
    rope, window = rotary(layer, adjacent=False, local=is_local), sliding(layer) if is_local else EVERYTHING
    h = h + attention(layer, layer.norm("attn_norm", h), rope, window) * (config.real("attention.value_scale", 1) or 1)
    router = Router.from_keys(config, renormalize=True)
    return (h + feed_forward(layer, layer.norm("ffn_norm", h), router)).named("out")


def _draft_block(layer: Layer, h: Value) -> Value:
    return layer.draft_norm(
        _block(layer, h), "layer_output_norm" if "layer_output_norm" in layer else "nextn.shared_head_norm"
    )


TENSORS: Names = {
    **DECODER,
    **DRAFT_HEAD,
    "self_attn.attention_sink_bias": "attn_sinks.weight",
    "pre_mlp_layernorm": "ffn_norm",
    "final_layernorm": "layer_output_norm",
}


def complete(s: Settings) -> Settings:
    """transformers saves a config in another form than the published one."""
    if "hybrid_layer_pattern" in s:
        return s
    full, local = (s.rope.section(f"{kind}_attention") for kind in ("full", "sliding"))
    local.expect(rope_type="default", partial_rotary_factor=full.real("partial_rotary_factor", default=1))
    return s.but(
        hybrid_layer_pattern=[int(slides) for slides in sliding_layers(s)],
        swa_num_key_value_heads=2 * s.count("num_key_value_heads"),
        swa_rope_theta=local.real("rope_theta"),
        rope_parameters=full.values,
    )


def keys(s: Settings) -> Keys:
    s.expect(
        swa_head_dim=s.head_size, swa_num_attention_heads=s.heads, n_group=1, norm_topk_prob=True, attention_bias=False
    )
    slides = s.per_layer("hybrid_layer_pattern", 0, 1) + [1] * (s.blocks - s.layers)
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


CLASSES = ("MiMoV2FlashForCausalLM",)
FAMILIES = [
    Family(
        "mimo2",
        mimo2,
        CLASSES,
        keys,
        TENSORS,
        complete=complete,
        rename=after_layers,
        draft_block=_draft_block,
        drafts_before_norm=True,
    )
]
