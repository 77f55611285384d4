"""Feed-forward networks: dense, shared and routed."""

from dataclasses import dataclass, replace

import numpy as np

from pymoe.errors import ModelError
from pymoe.files.config import Config
from pymoe.graph.functions import UNGATED, FeedForward, apply, matmul
from pymoe.graph.matrix import Matrix
from pymoe.graph.options import Activation, Scoring
from pymoe.graph.values import Mixture, Value
from pymoe.kernels._runtime import Kind
from pymoe.models.blocks.network import Layer

MAX_EXPERTS = 1 << 16
#: By `expert_gating_func`. The third is a softmax after selection.
_SCORINGS: dict[int, Scoring] = {1: "softmax", 2: "sigmoid", 3: "softmax", 4: "sqrt_softplus"}


@dataclass(frozen=True)
class Router:
    """How a family turns a router's logits into experts and weights."""

    scoring: Scoring = "softmax"
    renormalize: bool = True
    scale: float = 1
    groups: int = 1
    groups_used: int = 1
    #: A group is rated by its best expert, not by the sum of its best two.
    groups_by_maximum: bool = False
    #: The weight multiplies the expert's input instead of its output.
    weights_input: bool = False
    #: The selection bias is added to the logits, not to the scores.
    biases_logits: bool = False

    @classmethod
    def from_keys(cls, config: Config, usual: Scoring = "sigmoid", renormalize: bool = False) -> "Router":
        """For the families whose files decide. The arguments hold where a file has no key."""
        function = config.integer("expert_gating_func", 0, most=len(_SCORINGS))
        groups = config.integer("expert_group_count", 1) or 1
        return cls(
            scoring=_SCORINGS.get(function, usual),
            renormalize=config.flag("expert_weights_norm", renormalize) or function == 3,
            scale=config.real("expert_weights_scale", 1) or 1,
            groups=groups,
            groups_used=config.integer("expert_group_used_count", least=1, most=groups) if groups > 1 else 1,
        )


SOFTMAX = Router()


def feed_forward(
    layer: Layer, x: Value, router: Router = SOFTMAX, activation: Activation = "swiglu", clamps_all: bool = False
) -> Value:
    """Whichever the layer has: a dense network, or routed experts with or without a shared one.

    With `clamps_all`, the routed experts' limit holds for the other networks too, unless the file gives them one.
    """
    limit = layer.config.reals("swiglu_clamp_exp", 0)[layer.index]
    shared_limit = layer.config.reals("swiglu_clamp_shexp", limit if clamps_all else 0)[layer.index]
    if "ffn_gate_inp" not in layer:
        return dense(layer, x, activation, shared_limit)
    y = routed(layer, x, router, activation, limit)
    return y + shared(layer, x, activation, shared_limit) if "ffn_down_shexp" in layer else y


def dense(layer: Layer, x: Value, activation: Activation = "swiglu", limit: float = 0) -> Value:
    width = layer.integer("feed_forward_length", 0) or None
    return replace(_network(layer, "", x.size, width, 1, activation), limit=limit)(x).named("ffn_down")


def shared(layer: Layer, x: Value, activation: Activation = "swiglu", limit: float = 0) -> Value:
    """The expert that every token runs, behind its own gate if the file has one."""
    y = replace(_network(layer, "_shexp", x.size, None, 1, activation), limit=limit)(x)
    if "ffn_gate_inp_shexp" in layer:
        y = y * apply("sigmoid", layer.linear("ffn_gate_inp_shexp", x, 1))
    return y.named("shared")


def routed(
    layer: Layer,
    x: Value,
    router: Router = SOFTMAX,
    activation: Activation = "swiglu",
    limit: float = 0,
    router_input: Value | None = None,
) -> Value:
    """The weighted sum of the experts that the sequence's schedule lets each token pick."""
    config, graph, u = layer.config, layer.graph, router_input or x
    # A vector called ffn_gate_inp.scale is on the router's input, and is the architecture's business.
    scaled = "ffn_gate_inp.scale" in layer and layer.tensor("ffn_gate_inp.scale").shape[-1] == 1
    stated = config.integer("expert_count", least=1, most=MAX_EXPERTS)
    scorer = layer.matrix("ffn_gate_inp", None, u.size, scaled=scaled)
    experts = scorer.rows
    if experts != stated and (experts > stated or not isinstance(config.raw("expert_used_count"), np.ndarray | list)):
        raise ModelError(f"{scorer.name} scores {experts} experts; {config.full_key('expert_count')} is {stated}")
    if experts % router.groups:
        key = config.full_key("expert_group_count")
        raise ModelError(f"{key} is {router.groups}, which does not divide the {experts} experts")
    count, limit_count = layer.integer("expert_used_count"), experts // router.groups * router.groups_used
    if count > limit_count:
        key = config.full_key("expert_used_count")
        raise ModelError(f"{key} is {count} for layer {layer.index}, which can pick {limit_count} experts at most")

    bias = layer.optional("exp_probs_b.bias", experts)
    routing = graph.record(
        Kind.ROUTE,
        (matmul(scorer, u).named("router"), None if bias is None else graph.constant(bias)),
        1,
        experts,
        holds="routing",
        trained=count or min(max(*layer.network.per_block("expert_used_count"), 1), limit_count),
        groups=router.groups,
        groups_used=router.groups_used,
        scoring=router.scoring,
        groups_by_maximum=router.groups_by_maximum,
        renormalize=router.renormalize,
        biases_logits=router.biases_logits,
        scale=router.scale,
    )
    width = layer.integer("expert_feed_forward_length", 0) or None
    network = _network(layer, "_exps", x.size, width, experts, activation)
    y = replace(network, limit=limit, weights_input=router.weights_input)(x.named("routed_input"), routing)
    fixed = _fixed_experts(layer, count, experts)
    graph.mixtures[layer.index] = Mixture(layer.index, routing.op, y.op.sources[0], y.op, count, limit_count, fixed)
    return y.named("routed")


def _network(
    layer: Layer, suffix: str, outer: int, width: int | None, count: int, activation: Activation
) -> FeedForward:
    def matrix(part: str, rows: int | None, columns: int | None) -> Matrix:
        if suffix == "_exps" and f"ffn_{part}.0" in layer:
            return _stacked([layer.matrix(f"ffn_{part}.{expert}", rows, columns) for expert in range(count)])
        return layer.matrix(f"ffn_{part}{suffix}", rows, columns, count)

    down = matrix("down", outer, width)
    width = down.columns
    if f"ffn_gate_up{suffix}" in layer:
        rows = {f"ffn_gate{suffix}": width, f"ffn_up{suffix}": width}
        fused_gate, fused_up = layer.fused(f"ffn_gate_up{suffix}", rows, outer, count)
        return FeedForward(fused_up, fused_gate, down, activation)
    gate = None if activation in UNGATED else matrix("gate", width, outer)
    return FeedForward(matrix("up", width, outer), gate, down, activation)


def _stacked(matrices: list[Matrix]) -> Matrix:
    """Experts that are stored as a tensor each."""
    first = matrices[0]
    for other in matrices:
        if (other.format, other.slices[0].shape) != (first.format, first.slices[0].shape):
            raise ModelError(
                f"{other.name} differs in type or shape from {first.name}; a layer's experts must be alike"
            )
    scales = np.concatenate([np.ones(1, np.float32) if m.scales is None else m.scales for m in matrices])
    biases = [np.zeros((1, m.rows), np.float32) if m.bias is None else m.bias for m in matrices]
    bias = np.concatenate(biases) if any(m.bias is not None for m in matrices) else None
    return Matrix(first.name, first.format, [m.slices[0] for m in matrices], scales, bias)


def _fixed_experts(layer: Layer, count: int, experts: int) -> np.ndarray | None:
    if "ffn_gate_tid2eid" not in layer:
        return None
    tensor = layer.tensor("ffn_gate_tid2eid", (layer.network.embeddings.rows, count))
    table = tensor.data.view(np.int32).copy() if tensor.format.name == "I32" else None
    if table is None or table.min() < 0 or table.max() >= experts:
        raise ModelError(f"{tensor.name} is not an I32 table of experts from 0 to {experts - 1}")
    return table
