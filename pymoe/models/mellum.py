"""Mellum 2: Qwen3's layers, most of them sliding. Only the full ones have YaRN."""

from functools import partial

from pymoe.checkpoints.names import DECODER, Keys, keys_by_layer_type, sliding_layers
from pymoe.checkpoints.settings import Settings
from pymoe.graph.attention import EVERYTHING
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import attention, sliding
from pymoe.models.blocks.decoder import stacked
from pymoe.models.blocks.drafts import MTP_HEAD, after_layers
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.network import Layer
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family


def _block(layer: Layer, h: Value) -> Value:
    is_local = layer.config.integer("attention.sliding_window", 0) > 0 and layer.is_local(period=4)
    rope = rotary(layer, adjacent=False, local=is_local, scaled=not is_local)
    h = h + attention(layer, layer.norm("attn_norm", h), rope, sliding(layer) if is_local else EVERYTHING)
    router = Router.from_keys(layer.config, "softmax", renormalize=True)
    return (h + feed_forward(layer, layer.norm("ffn_norm", h), router)).named("out")


def keys(s: Settings) -> Keys:
    heads = [*s.entries("mtp_layer_types", []), *["sliding_attention"] * s.blocks][: s.blocks - s.layers]
    slides = sliding_layers(s) + [kind == "sliding_attention" for kind in heads]
    return keys_by_layer_type(s.but(mtp_layer_types=heads)) | {
        "attention.sliding_window_pattern": slides,
        "expert_weights_norm": s.flag("norm_topk_prob", True),
    }


FAMILIES = [
    Family(
        "mellum",
        partial(stacked, _block),
        ("MellumForCausalLM",),
        keys,
        {**DECODER, **MTP_HEAD},
        rename=after_layers,
        draft_block=lambda layer, h: layer.draft_norm(_block(layer, h)),
        splitting_rule="mellum2",
    )
]
