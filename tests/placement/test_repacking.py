"""Repacked weights give the bits of mapped ones."""

import numpy as np
import pytest
from command_line import command, json_output
from golden_models import model_path
from small_models import MODELS, widened

import pymoe
from pymoe import system

TYPES = ("Q4_K", "Q6_K", "Q8_0", "Q5_1")
MXFP4 = model_path("gpt-oss-mxfp4")


@pytest.mark.parametrize("name", ["qwen3moe", "gemma4-moe", "deepseek3", "nemotron-puzzle"])
def test_logits_are_the_same_whole_and_token_by_token(isa, name, tmp_path):
    """The head is the embedding too, and some matrices are halves of a fused one or have ragged rows."""
    small = widened(MODELS[name].but(vocab_size=104), TYPES)
    path, ids = small.write(tmp_path / "m.gguf"), small.ids(20)
    wanted, model = pymoe.load(path).logits(ids), pymoe.load(path, repack=True)
    assert bool(model._engine().placement.copies) == isa.startswith("avx2")
    session = model.session()
    assert np.array_equal(model.logits(ids), wanted) and np.array_equal([session.eval([id]) for id in ids], wanted)


def test_what_does_not_fit_or_has_a_budget_is_refused(monkeypatch):
    with pytest.raises(pymoe.InputError, match="memory budget"):
        pymoe.load(MXFP4, memory_budget="1G", repack=True)
    if pymoe.load(MXFP4, repack=True)._engine().placement.copies:
        monkeypatch.setattr(system, "available_memory", lambda: 1000)
        with pytest.raises(pymoe.InputError, match="repacking takes"):
            pymoe.load(MXFP4, repack=True)


@pytest.mark.parametrize(
    "words", [["--repack", MXFP4], [MXFP4, "-rtr"], ["-rtr", "1", MXFP4], [MXFP4, "--repack", "0"]]
)
def test_the_flag_as_other_programs_spell_it(words):
    (row,) = json_output("bench", *words, "-p", 0, "-n", 1, "-r", 1)
    assert row["repack"] == (row["isa"].startswith("avx2") and "0" not in words)


def test_a_list_of_settings_is_not_taken_for_a_model():
    assert "expected 0, 1 or nothing" in command("bench", MXFP4, "--repack", "0,1")[2]
