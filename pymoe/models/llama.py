"""Llama 3 and Mixtral: the standard decoder."""

from pymoe.blocks.attention import attention
from pymoe.blocks.experts import dense, routed
from pymoe.blocks.network import Network
from pymoe.blocks.rotary import rotary
from pymoe.graph.values import Value


def llama(net: Network) -> Value:
    feed_forward = routed if net.config.integer("expert_count", 0) else dense
    h = net.embed()
    for layer in net.layers():
        h = h + attention(layer, layer.norm("attn_norm", h), rotary(layer, adjacent=True))
        h = (h + feed_forward(layer, layer.norm("ffn_norm", h))).named("out")
    return net.logits(h)
