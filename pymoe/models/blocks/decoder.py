"""The standard decoder, for families that differ from it in nothing but tensors that the file has or lacks."""

from collections.abc import Callable
from functools import partial

from pymoe.graph.values import Value
from pymoe.models.blocks.attention import attention
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.rotary import rotary


def stacked(block: Callable[[Layer, Value], Value], net: Network) -> Value:
    """The model whose layers are all `block`."""
    h = net.embed()
    for layer in net.layers():
        h = block(layer, h)
    return net.logits(h)


def standard_block(layer: Layer, h: Value, adjacent: bool = False, router: Router | None = None) -> Value:
    """Attention, then a feed-forward network, each behind a norm. Without a `router`, the file's keys describe it."""
    h = h + attention(layer, layer.norm("attn_norm", h), rotary(layer, adjacent=adjacent))
    return (h + feed_forward(layer, layer.norm("ffn_norm", h), router or Router.from_keys(layer.config))).named("out")


def decoder(net: Network, adjacent: bool = False, router: Router | None = None) -> Value:
    return stacked(partial(standard_block, adjacent=adjacent, router=router), net)
