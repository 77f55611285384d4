"""Perplexity, tuning and pruning from Python."""

import pytest
from command_line import json_output
from golden_models import model_path

import pymoe

PATH, TEXT = model_path("granitemoe"), "The tide goes out twice a day, and the boats wait. " * 40
SMALL = {"ctx_size": 32, "chunks": 4}


def test_a_schedule_is_compared_with_the_files_or_with_any_other():
    model = pymoe.load(PATH)
    plain, cut = model.perplexity(TEXT, **SMALL), model.perplexity(TEXT, 1, **SMALL)
    assert plain.reference is None and cut.reference.perplexity == plain.perplexity and cut.kl_divergence.value > 0
    assert model.perplexity(TEXT, against=1, **SMALL).reference.perplexity == cut.perplexity
    assert model.perplexity(TEXT, 1, against=pymoe.load(PATH), **SMALL) == cut
    with pytest.raises(pymoe.InputError, match="another vocabulary"):
        model.perplexity(TEXT, against=pymoe.load(PATH, override_kv={"tokenizer.ggml.model": "gemma4"}), **SMALL)


def test_a_pruned_copy_is_compared_with_its_original(tmp_path):
    model = pymoe.load(PATH)
    pruning = model.prune(TEXT, 4, tmp_path / "p.gguf", **SMALL)
    banned = model.perplexity(TEXT, model.make_schedule(ban=pruning.dropped), **SMALL)
    found = json_output("perplexity", tmp_path / "p.gguf", "--against", PATH, "-p", TEXT, "-c", 32, "--chunks", 4)
    assert found["kl_divergence"] == pytest.approx(banned.kl_divergence.value, rel=1e-3)
    assert found["top1_agreement"] == banned.top1_agreement.value < 1


def test_a_tuned_schedule_saves_itself_for_its_own_model(tmp_path):
    model = pymoe.load(PATH)
    tuning = model.tune(TEXT, budget=0.7, **SMALL)
    tuning.schedule.save(tmp_path / "s.json")
    assert model.make_schedule(tmp_path / "s.json") == tuning.schedule and tuning.held_out["tuned"]["cost"] < 0.8
    with pytest.raises(pymoe.ScheduleError, match="another model"):
        pymoe.load(model_path("qwen3moe"), tmp_path / "s.json")
    assert pymoe.load(PATH, memory_budget="20M").tune(TEXT, budget=0.7, **SMALL).schedule == tuning.schedule
