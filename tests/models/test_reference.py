"""Every architecture against the NumPy reference, at sizes and in layouts that the golden models do not have."""

from pathlib import Path

import numpy as np
import pytest
from golden_models import CASES, FAMILY_CASES, distance, expected, model_path
from reference import Reference
from small_models import MODELS, StoredModel, widened

import pymoe
from pymoe.engine.step import Piece, Taps
from pymoe.files.model_file import ModelFile
from pymoe.models import ARCHITECTURES

# The 16-bit cache is all that rounds.
CLOSE = 0.003


def assert_matches(small, model, schedule=None, tokens=24):
    """The reference follows our choice of experts, which may differ from its own at a rare near tie."""
    ids, runner, taps = small.ids(tokens), model._engine().runner, Taps(routing=True)
    schedule = model.make_schedule(schedule, rescale=False)
    found = runner.evaluate(runner.context(schedule), ids, tokens, taps)
    chosen = {layer: steps[0] for layer, steps in taps.experts.items()}
    reference = Reference(small, ids, schedule, chosen)
    assert distance(found, reference.logits) < CLOSE
    assert chosen.keys() == reference.chosen.keys()
    for layer, experts in chosen.items():
        assert np.any(np.sort(experts) != np.sort(reference.chosen[layer]), axis=1).sum() <= 1


@pytest.mark.parametrize("case", CASES)
def test_the_reference_agrees_with_transformers(case):
    source, wanted = StoredModel(model_path(case)), expected(case)
    assert distance(Reference(source, wanted["tokens"]).logits, wanted["logits"]) < 1e-3


def test_every_architecture_has_a_small_model():
    wired = {ModelFile(model_path(case)).metadata["general.architecture"] for case in FAMILY_CASES}
    wired |= {"qwen3vl"}  # the same code as qwen3vlmoe
    assert {small.architecture for small in MODELS.values()} | wired == {
        f.architecture for f in ARCHITECTURES.values() if not f.is_encoder
    }


@pytest.mark.parametrize("name", MODELS)
def test_odd_sizes_and_other_patterns(isa, name, tmp_path):
    small = MODELS[name]
    model = pymoe.load(small.write(tmp_path / "m.gguf"), threads=2)
    assert_matches(small, model)
    if any(model.schedule):
        assert_matches(small, model, 0)
        assert_matches(small, model, [7, 1, 0, 8, 4][: len(model.schedule)])


def test_bailing_agrees_with_llama_cpp(isa, tmp_path):
    """No golden model has this architecture.

    The stored logits are those of the llama.cpp in llama-cpp-python 0.3.38 on this same file, with an F32 cache and no
    flash attention. It needs `tokenizer.ggml.model` set to "none" and `bailingmoe3.vocab_size` added.
    """
    small = MODELS["bailingmoe3"].but({"attention.layer_norm_rms_epsilon": 1e-6})
    found = pymoe.load(small.write(tmp_path / "m.gguf")).logits(small.ids(24))
    assert distance(found, np.load(Path(__file__).with_name("bailing_logits.npy"))) < CLOSE


@pytest.mark.parametrize("experts", [257, 1025])
@pytest.mark.parametrize("name", ["qwen3moe", "scout", "deepseek3"])
def test_many_experts_and_any_count(name, experts, tmp_path):
    keys = {"expert_count": experts, "expert_used_count": 23, "expert_feed_forward_length": 5, "block_count": 2}
    small = MODELS[name].but(keys | {"expert_group_count": 1, "attention.rope_pattern": [True, False]})
    model = pymoe.load(small.write(tmp_path / "m.gguf"), threads=2)
    for count in (None, 0, 1, experts):
        assert_matches(small, model, count, tokens=6)


@pytest.fixture(scope="module", params=[name for name in MODELS if name != "maverick"])
def quantised(request, tmp_path_factory):
    small = widened(MODELS[request.param], ("Q4_K", "Q6_K", "Q5_1", "Q4_0", "Q8_0", "BF16"))
    return small.write(tmp_path_factory.mktemp("wide") / "m.gguf"), Reference(small, small.ids(12))


def test_quantised_weights_meet_int8_activations(isa, quantised, monkeypatch):
    """The routing is forced, since one flipped expert would swamp the rounding."""
    path, reference = quantised
    model = pymoe.load(path, threads=2)
    runner = model._engine().runner
    assert any(op.holds == "blocks" for op in runner.graph.ops)
    found = runner.step([Piece(runner.context(model.schedule), reference.ids.tolist(), 12, reference.chosen)])
    assert (found - reference.logits).std() < 0.03 * reference.logits.std()
