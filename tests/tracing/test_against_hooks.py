"""Steering, held to transformers with forward hooks, for a softmax, a sigmoid and a grouped router."""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from golden_checkpoints import unpack_checkpoint
from golden_models import THRESHOLD, distance, expected, model_path

import pymoe

torch = pytest.importorskip("torch", reason="torch is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")

LAYER, LENGTH = 1, 24


@pytest.fixture(scope="module", params=["qwen3moe", "glm4moe", "deepseek3"], ids=["softmax", "sigmoid", "grouped"])
def pair(request, tmp_path_factory):
    folder = unpack_checkpoint(request.param, tmp_path_factory.mktemp("checkpoint"))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    ours, ids = pymoe.load(model_path(request.param), threads=1), expected(request.param)["tokens"][:LENGTH].tolist()
    assert (getattr(theirs.config, "n_group", 1) > 1) == (request.param == "deepseek3")
    gates = {layer: theirs.model.layers[layer].mlp.gate for layer in ours.expert_limits}
    return SimpleNamespace(ours=ours, theirs=theirs, ids=ids, gates=gates, block=theirs.model.layers[LAYER])


def check(pair, found, hooks):
    """`hooks` maps modules to functions from their inputs and output to another output."""
    with ExitStack() as stack:
        for module, hook in hooks.items():
            stack.enter_context(module.register_forward_hook(lambda _, given, out, hook=hook: hook(given, out)))
        wanted = pair.theirs(torch.tensor([pair.ids])).logits[0].numpy()
    assert distance(found, wanted) < THRESHOLD < distance(pair.ours.logits(pair.ids), wanted) / 2


def weights_of(gate, logits, experts):
    scores = logits.sigmoid() if hasattr(gate, "e_score_correction_bias") else logits.softmax(-1)
    weights = scores.gather(1, experts)
    total = weights.sum(-1, keepdim=True) if gate.norm_topk_prob else 1
    return weights / total * getattr(gate, "routed_scaling_factor", 1)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_a_schedule_that_changes_within_a_sequence(pair):
    session, counts = pair.ours.session(), [4] * 7 + [1] * 7 + [3] * 9 + [2]
    found = []
    for token, count in zip(pair.ids, counts, strict=True):
        session.schedule = pair.ours.make_schedule(count, rescale=False)
        found.append(session.eval([token]))

    def route(gate, given, out):
        weights, experts = torch.zeros(LENGTH, 4), torch.zeros(LENGTH, 4).long()
        for row, count in enumerate(counts):
            with patch.object(gate, "top_k", count):
                weights[row, :count], experts[row, :count] = (each[row] for each in gate.forward(*given)[1:])
        return out[0], weights, experts

    check(pair, np.array(found), {gate: partial(route, gate) for gate in pair.gates.values()})


def test_replay(pair):
    trace = pair.ours.trace(pair.ids[::-1])

    def hook(layer):
        experts = torch.tensor(trace.experts[layer]).long()
        return lambda _, out: (out[0], weights_of(pair.gates[layer], out[0], experts), experts)

    hooks = {gate: hook(layer) for layer, gate in pair.gates.items()}
    check(pair, pair.ours.logits(pair.ids, replay=trace.experts), hooks)


@pytest.mark.parametrize("kind", ["add", "replace"])
@pytest.mark.parametrize("rows", [(), (LENGTH,)], ids=["a vector", "by token"])
@pytest.mark.parametrize(
    ("name", "module"), [("out", ""), ("attn_output", "self_attn.o_proj"), ("attn_norm", "input_layernorm")]
)
def test_patches(pair, kind, rows, name, module):
    array = noise(*rows, pair.theirs.config.hidden_size)
    found = pair.ours.logits(pair.ids, **{kind: {f"blk.{LAYER}.{name}": array}})
    check(pair, found, {pair.block.get_submodule(module): lambda _, out: out * (kind == "add") + torch.tensor(array)})


def test_one_expert_s_output_is_read_and_patched(pair):
    expert, experts = int(pair.ours.trace(pair.ids).load[LAYER].argmax()), pair.block.mlp.experts
    name, vector = f"blk.{LAYER}.expert.{expert}", 3 * noise(pair.theirs.config.hidden_size)

    def hook(given, out):
        x, picks, weights = given
        weight = (weights * (picks == expert)).sum(-1, keepdim=True)
        alone = experts.forward(x, torch.full_like(picks[:, :1], expert), torch.ones_like(weight))
        assert distance(pair.ours.tap(pair.ids, name)[name], (alone * (weight > 0)).numpy()) < THRESHOLD
        return out + weight * (torch.tensor(vector) - alone)

    check(pair, pair.ours.logits(pair.ids, replace={name: vector}), {experts: hook})
