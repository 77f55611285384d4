"""Reading intermediate values by name."""

import numpy as np
import pytest
from golden_models import CASES, expected, model_path

import pymoe
from pymoe.ops import dequantize

IDS = expected("qwen3moe")["tokens"]


@pytest.fixture(scope="module")
def model():
    return pymoe.load(model_path("qwen3moe"), threads=1)


@pytest.mark.parametrize("case", CASES)
def test_every_name_can_be_tapped_with_the_others_or_alone(case):
    model, ids = pymoe.load(model_path(case), threads=1), expected(case)["tokens"][:9]
    values = model.tap(ids, "*")
    assert list(values) == list(model._engine().graph.names)
    assert all(len(value) == 9 and np.isfinite(value).all() and value.any() for value in values.values())
    for name in (name for name in values if name.startswith("blk.1.")):
        assert np.array_equal(model.tap(ids, name)[name], values[name])


def test_values_are_what_their_names_say(model):
    values = model.tap(IDS, ["blk.[01].out", "blk.1.attn_*", "blk.1.route*", "output_norm"])
    weight = {name: dequantize(t.data, t.format.id) for name, t in model._engine().file.tensors.items()}
    summed = values["blk.0.out"] + values["blk.1.attn_output"] + values["blk.1.routed"]
    assert np.array_equal(values["blk.1.out"], summed)
    router = values["blk.1.routed_input"] @ weight["blk.1.ffn_gate_inp.weight"].T
    np.testing.assert_allclose(values["blk.1.router"], router, atol=1e-4)
    head = weight.get("output.weight", weight["token_embd.weight"])
    np.testing.assert_allclose(values["output_norm"] @ head.T, model.logits(IDS), atol=1e-4)
    assert values["blk.1.attn_heads"].shape[:2] == (48, model._engine().config.integer("attention.head_count"))


def test_taps_follow_the_schedule(model):
    values = model.tap("a text", "blk.[01].routed", expert_layers="0:0")
    assert not values["blk.0.routed"].any() and values["blk.1.routed"].any()


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["blk.0.out", "blk.*.nope"], r"'blk.\*.nope'; the model has token_embd, blk.\*.attn_norm"),
        ([], "expected"),
        (3, "expected"),
    ],
)
def test_bad_patterns(model, patterns, message):
    with pytest.raises(pymoe.InputError, match=message):
        model.tap(IDS, patterns)
