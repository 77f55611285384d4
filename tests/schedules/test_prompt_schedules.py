"""Schedules that hold one for prompts too."""

import json
import pickle

import pytest
from command_line import command, output
from golden_models import model_path

import pymoe

MODEL, PROMPT = model_path("qwen3moe"), "the experts of the router"
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def model():
    return pymoe.load(MODEL, threads=1)


def test_it_is_the_default_of_prompt_expert_layers(model):
    both = model.make_schedule(1, prompt_expert_layers=3)
    wanted = model.generate(PROMPT, expert_layers=1, prompt_expert_layers=3, **GREEDY).tokens
    assert wanted != model.generate(PROMPT, expert_layers=1, **GREEDY).tokens
    assert model.generate(PROMPT, expert_layers=both, **GREEDY).tokens == wanted
    assert model.session(both).generate(PROMPT, **GREEDY).tokens == wanted
    assert model.score(PROMPT, [" run"], both) == model.score(PROMPT, [" run"], 1, prompt_expert_layers=3)
    assert model.score(PROMPT, [" run"], both, prompt_expert_layers=1) == model.score(PROMPT, [" run"], 1)
    flags = "--raw", "-p", PROMPT, "-n", 12, "--temp", 0, "--ignore-eos", "-lec", 1, "--prompt-expert-layers", 3
    _, out, err = command("run", MODEL, *flags, "--json")
    assert json.loads(out)["tokens"] == wanted and "experts: 1, rescaled (prompt: 3)" in err


def test_every_rule_but_the_floor_holds_for_both(model):
    rules = {"rescale": False, "ban": {0: [1]}, "expert_gain": {1: {2: 0}}}
    both = model.make_schedule(2, floor=0.1, prompt_expert_layers=4, **rules)
    assert (both.with_prompt(None), both.prompt) == (
        model.make_schedule(2, floor=0.1, **rules),
        model.make_schedule(4, **rules),
    )
    assert model.make_schedule(both) == both != both.with_prompt(None)
    assert model.make_schedule(both, bias={0: {3: 1}}).prompt == model.make_schedule(both.prompt, bias={0: {3: 1}})
    assert model.make_schedule(2, prompt_expert_layers=2).prompt is None
    assert model.make_schedule(1, prompt_expert_layers=both).prompt == both.with_prompt(None)


def test_files_pickles_and_sessions_keep_both(model, tmp_path):
    both = model.make_schedule(model.make_schedule(1, rescale=False), prompt_expert_layers=2)
    assert both.prompt.rescale and not both.rescale
    both.save(path := tmp_path / "s.json")
    output("schedule", MODEL, path, "-o", tmp_path / "copy.gguf")
    (session := model.session(both)).generate(PROMPT, **GREEDY)
    session.save(tmp_path / "session")
    stored = pymoe.load(MODEL, path), pymoe.load(tmp_path / "copy.gguf"), model.load_session(tmp_path / "session")
    assert [each.schedule for each in stored] == [both] * 3 == [pickle.loads(pickle.dumps(both))] * 3
    assert "(prompt: 2, rescaled)" in output("inspect", tmp_path / "copy.gguf")
    document = json.loads(path.read_text())
    assert document["version"] == 2
    for wrong, message in (3, "lacks the list"), (document, "has a prompt_schedule itself"):
        path.write_text(json.dumps(document | {"prompt_schedule": wrong}))
        with pytest.raises(pymoe.ScheduleError, match=f"the prompt_schedule of .* {message}"):
            model.make_schedule(path)
