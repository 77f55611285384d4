"""OLMoE: queries and keys are normalised over all heads at once, and weights are not renormalised."""

from functools import partial

from pymoe.checkpoints.names import DECODER
from pymoe.graph.values import Value
from pymoe.models import qwen
from pymoe.models.blocks.attention import merge, mix, normalized, project
from pymoe.models.blocks.experts import Router, routed
from pymoe.models.blocks.network import Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family

_ROUTER = Router(renormalize=False)


def olmoe(net: Network, router: Router = _ROUTER) -> Value:
    h = net.embed()
    for layer in net.layers():
        rope = rotary(layer, adjacent=False)
        q, k, v = project(layer, layer.norm("attn_norm", h))
        q, k = normalized(layer, q.heads(1), k.heads(1))
        h = h + merge(layer, mix(layer, rope(q.heads(layer.heads)), rope(k.heads(layer.kv_heads)), v))
        h = (h + routed(layer, layer.norm("ffn_norm", h), router)).named("out")
    return net.logits(h)


FAMILIES = [Family("olmoe", olmoe, ("OlmoeForCausalLM",), partial(qwen.keys, renormalises=False), DECODER)]
