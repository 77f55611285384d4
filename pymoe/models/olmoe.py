"""OLMoE: queries and keys are normalised over all heads at once, and weights are not renormalised."""

from functools import partial

from pymoe.checkpoints.names import DECODER, softmax_keys
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import merge, mix, normalized_together, project
from pymoe.models.blocks.experts import Router, routed
from pymoe.models.blocks.network import Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family


def olmoe(net: Network) -> Value:
    h = net.embed()
    for layer in net.layers():
        rope = rotary(layer, adjacent=False)
        q, k, v = project(layer, layer.norm("attn_norm", h))
        q, k = normalized_together(layer, q, k)
        h = h + merge(layer, mix(layer, rope(q), rope(k), v))
        h = (h + routed(layer, layer.norm("ffn_norm", h), Router(renormalize=False))).named("out")
    return net.logits(h)


FAMILIES = [Family("olmoe", olmoe, ("OlmoeForCausalLM",), partial(softmax_keys, renormalises=False), DECODER)]
