"""OLMoE: queries and keys are normalised over all heads at once, and weights are not renormalised."""

from pymoe.blocks.attention import merge, mix, normalized, project
from pymoe.blocks.experts import Router, routed
from pymoe.blocks.network import Network
from pymoe.blocks.rotary import rotary
from pymoe.graph.values import Value


def olmoe(net: Network) -> Value:
    h = net.embed()
    for layer in net.layers():
        rope = rotary(layer, adjacent=False)
        q, k, v = project(layer, layer.norm("attn_norm", h))
        q, k = normalized(layer, q.heads(1), k.heads(1))
        h = h + merge(layer, mix(layer, rope(q.heads(layer.heads)), rope(k.heads(layer.kv_heads)), v))
        h = (h + routed(layer, layer.norm("ffn_norm", h), Router(renormalize=False))).named("out")
    return net.logits(h)
