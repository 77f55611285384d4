"""One layer's router and experts, run apart from the model on inputs that were tapped from it."""

import numpy as np

from pymoe.engine.policy import Policy
from pymoe.engine.product import Choice, Product
from pymoe.engine.runner import Runner
from pymoe.graph.functions import FeedForward
from pymoe.graph.values import Mixture
from pymoe.schedules.schedule import Schedule


def ranking(runner: Runner, mixture: Mixture, logits: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """Each token's best `depth` experts and their weights, [tokens, depth], from the router's logits.

    The weights are those that the trained count gives, continued past it with the same divisor.
    """
    policy = Policy(Schedule([0] * mixture.layer + [depth]), {mixture.layer: mixture})
    experts, weights = Choice(mixture, policy, runner.store)(logits, range(len(logits)))
    if (options := mixture.route.options)["renormalize"]:
        weights = weights * options["scale"] / (weights[:, : mixture.count].sum(1, keepdims=True) + 1e-20)
    return experts, weights


def pick_outputs(
    runner: Runner, mixture: Mixture, inputs: np.ndarray, experts: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """What each pick adds to the routed output, its weight included: [tokens, picks, width]."""
    # Each pick goes through as a token of its own, so that nothing is summed; and in the order of the experts, so that
    # each of those is read once.
    product, order = Product.of_experts(FeedForward.of(mixture), runner.store, 1), np.argsort(experts, axis=None)
    outputs = np.empty((experts.size, product.output.size), np.float32)
    picks = (each.reshape(-1, 1)[order] for each in (experts, weights))
    outputs[order] = product(inputs[order // experts.shape[1]], *picks)
    return outputs.reshape(*experts.shape, -1)
