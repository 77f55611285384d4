"""gpt-oss: attention sinks, every other layer sliding, and biases throughout."""

from pymoe.blocks.attention import attention, sliding
from pymoe.blocks.experts import routed
from pymoe.blocks.network import Network
from pymoe.blocks.rotary import rotary
from pymoe.graph.functions import EVERYTHING
from pymoe.graph.values import Value


def gpt_oss(net: Network) -> Value:
    h = net.embed()
    for layer in net.layers():
        local = layer.is_local(period=2)
        rope = rotary(layer, adjacent=False, local=local, truncate=False)
        h = h + attention(layer, layer.norm("attn_norm", h), rope, sliding(layer) if local else EVERYTHING)
        h = (h + routed(layer, layer.norm("post_attention_norm", h), activation="shifted_glu", limit=7)).named("out")
    return net.logits(h)
