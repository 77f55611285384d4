"""Several residual streams, a head each, which every block reads a mixture of and writes back to."""

from collections.abc import Callable
from functools import reduce
from operator import add

import numpy as np

from pymoe.checkpoints.names import Keys, Names
from pymoe.checkpoints.settings import Settings
from pymoe.graph.functions import apply, balanced, rms
from pymoe.graph.values import Value
from pymoe.models.blocks.network import Network, Tensors


def spread(net: Network) -> Value:
    return net.embed().repeated(net.config.integer("hyper_connection.count", least=2, most=64)).copy()


def summed(streams: Value) -> Value:
    return reduce(add, map(streams.head, range(streams.head_count)))


def read(owner: Tensors, name: str, streams: Value, *sizes: int) -> list[Value]:
    """The mixture of the streams, and after it logits of those sizes."""
    count, epsilon = streams.head_count, owner.config.real("hyper_connection.epsilon")
    sizes = count, *sizes
    logits = owner.linear(f"{name}_fn", rms(streams.heads(1), owner.network.epsilon), sum(sizes))
    logits = logits * owner.vector(f"{name}_scale", len(sizes)).repeat(sizes) + owner.vector(f"{name}_base", sum(sizes))
    shares, *others = logits.split(*sizes)
    return [summed(streams * (apply("sigmoid", shares) + np.full(count, epsilon)).heads(count)), *others]


def through(layer: Tensors, part: str, streams: Value, block: Callable[[Value], Value]) -> Value:
    """The streams after a block. They are also mixed with each other, by weights that keep their sum."""
    count, config = streams.head_count, layer.config
    x, gains, mixing = read(layer, f"hc_{part}", streams, count, count * count)
    rounds = config.integer("hyper_connection.sinkhorn_iterations", least=1, most=1000)
    mixing = balanced(mixing.heads(count), rounds, config.real("hyper_connection.epsilon"))
    carried = (streams.head(n).repeated(count) * mixing.head(n).heads(count) for n in range(count))
    y = block(layer.norm(f"{part}_norm", x))
    return reduce(add, carried, y.repeated(count) * (apply("sigmoid", gains) * 2).heads(count))


STREAM_PARTS = "fn", "base", "scale"
STREAMS: Names = {f"hc_{at}_{part}": f"hc_{at}_{part}.weight" for at in ("attn", "ffn") for part in STREAM_PARTS}


def stream_keys(s: Settings) -> Keys:
    limits = [s.real("swiglu_limit")] * s.blocks if "swiglu_limit" in s else None
    return {
        "hyper_connection.count": s.count("hc_mult"),
        "hyper_connection.sinkhorn_iterations": s.count("hc_sinkhorn_iters"),
        "hyper_connection.epsilon": s.real("hc_eps"),
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
    }
