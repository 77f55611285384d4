"""`bias` and `expert_gain`, against transformers' own routers under hooks."""

from unittest.mock import patch

import pytest
from golden_models import THRESHOLD, distance, expected, model_path

import pymoe

torch = pytest.importorskip("torch", reason="torch is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")


def steering(bias, gains, score):
    """A hook that lets the router choose again from shifted logits, and weighs that choice by its own."""

    def hook(router, inputs, outputs):
        logits, linear = outputs[0], torch.nn.functional.linear
        shifts, factors = torch.zeros(logits.shape[-1]), torch.ones(logits.shape[-1])
        shifts[list(bias)], factors[list(gains)] = torch.tensor([*bias.values()]), torch.tensor([*gains.values()])
        with patch("torch.nn.functional.linear", lambda *arguments: linear(*arguments) + shifts):
            chosen = router.forward(*inputs)[2]
        weights = score(logits).gather(1, chosen)
        weights = weights / weights.sum(1, keepdim=True) if router.norm_topk_prob else weights
        return logits, weights * getattr(router, "routed_scaling_factor", 1) * factors[chosen], chosen

    return hook


@pytest.mark.parametrize("case", ["qwen3moe", "olmoe", "glm4moe", "deepseek3"])
@pytest.mark.parametrize(("bias", "gains"), [({1: 2.0, 4: -1.5}, {}), ({}, {0: 0.0, 5: 3.0}), ({1: 2.0}, {1: 0.5})])
def test_they_give_the_logits_of_hooked_routers(checkpoint, case, bias, gains):
    ours, ids = pymoe.load(model_path(case), threads=1), expected(case)["tokens"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(case), dtype=torch.float32)
    score = torch.sigmoid if case in ("glm4moe", "deepseek3") else torch.nn.Softmax(-1)
    for layer in ours.expert_limits:
        theirs.model.layers[layer].mlp.gate.register_forward_hook(steering(bias, gains, score))
    with torch.no_grad():
        wanted = theirs(torch.tensor(ids).long()[None]).logits[0].numpy()
    schedule = ours.make_schedule(
        **{name: dict.fromkeys(ours.expert_limits, rule) for name, rule in (("bias", bias), ("expert_gain", gains))}
    )
    assert distance(ours.logits(ids, schedule), wanted) <= THRESHOLD < distance(ours.logits(ids), wanted)
