"""Instella-MoE: DeepSeek-V3 with gated attention and FarSkip's two residual streams."""

from pymoe.blocks.attention import merge
from pymoe.blocks.experts import Router, dense, routed, shared
from pymoe.blocks.latent import latent_attention
from pymoe.blocks.network import Network
from pymoe.graph.functions import apply
from pymoe.graph.values import Value


def instella(net: Network) -> Value:
    router, dense_layers = Router.from_keys(net.config), net.config.integer("leading_dense_block_count")
    full = early = net.embed()  # `early` lacks only the previous layer's routed experts
    for layer in net.layers():
        x = layer.norm("attn_norm", early)
        heads = latent_attention(layer, x)
        attended = full + merge(layer, heads * apply("sigmoid", layer.linear("attn_gate", x, heads.size)))
        n = layer.norm("ffn_norm", full)  # the experts never see their own layer's attention
        if layer.index < dense_layers:
            full = early = attended + dense(layer, n)
        else:
            early = attended + shared(layer, n)
            full = early + routed(layer, n, router)
        full.named("out")
    return net.logits(full)
