"""One layer's router and experts, run apart from the model on inputs that were tapped from it."""

import numpy as np

from pymoe.engine.policy import Policy
from pymoe.engine.program import Program, Run, bare_step, step_of
from pymoe.engine.runner import Runner
from pymoe.graph.functions import FeedForward
from pymoe.graph.values import Graph, Mixture
from pymoe.kernels._runtime import Kind
from pymoe.schedules.schedule import Schedule


def ranking(runner: Runner, mixture: Mixture, logits: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """Each token's best `depth` experts and their weights, [tokens, depth], from the router's logits.

    The weights are those that the trained count gives, continued past it with the same divisor.
    """
    graph, options, bias = Graph(), mixture.route.options, mixture.route.inputs[1]
    source = graph.input(mixture.experts)
    inputs = source, None if bias is None else graph.constant(bias.op.options["array"])
    routing = graph.record(Kind.ROUTE, inputs, 1, mixture.experts, holds="routing", **options)
    tokens = len(logits)
    program = Program(source.copy(), runner.kernels, runner.workers, capacity=tokens, slots=depth, kept=[routing.op])
    program.floats(source, tokens)[:, 0] = logits
    policy = Policy(Schedule([depth]), {0: mixture})
    program.run(step_of([Run([0] * tokens, policies=policy.address)]))
    _, experts, weights = program.routing(routing.op, tokens)
    if options["renormalize"]:
        weights = weights * options["scale"] / (weights[:, : mixture.count].sum(1, keepdims=True) + 1e-20)
    return experts.copy(), weights.copy()


def pick_outputs(
    runner: Runner, mixture: Mixture, inputs: np.ndarray, experts: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """What each pick adds to the routed output, its weight included: [tokens, picks, width]."""
    graph, network = Graph(), FeedForward.of(mixture)
    source, routing = graph.input(network.up.columns), graph.input(0, "routing")
    # Each pick goes through as a token of its own, so that nothing is summed.
    rows, output = experts.size, network(source, routing)
    program = Program(output, runner.kernels, runner.workers, capacity=rows, slots=1)
    program.floats(source, rows)[:, 0] = np.repeat(inputs, experts.shape[1], axis=0)
    counts, ids, factors = program.routing(routing.op, rows)
    counts[:], ids[:, 0], factors[:, 0] = 1, experts.reshape(-1), weights.reshape(-1)
    outputs = np.empty((*experts.shape, output.size), np.float32)
    program.run(bare_step(rows, outputs))
    return outputs
