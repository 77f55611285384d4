"""The model for lm-eval, against the library's own calls."""

import json
import os
import subprocess
import sys
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace

import pytest
from golden_models import model_path

import pymoe
from pymoe.engine.runner import Runner

pytest.importorskip("lm_eval")
from lm_eval.api.registry import get_model

from pymoe.lm_eval import PymoeLM

MODEL = model_path("qwen3moe")
SHOTS = "Question: what is the tide?\nAnswer: water\n\n" * 6
QUESTIONS = [f"Question: {text}?\nAnswer:" for text in ("who routes", "how many experts run", "why")]
CHOICES = [" the router", " two", " because of the moon"]


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


@pytest.fixture(scope="module")
def model():
    return pymoe.load(MODEL, threads=1, ctx_size=512)


def test_the_entry_point_and_the_registry_name_the_class():
    toml = (Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8")
    name, target = toml.split('[project.entry-points."lm_eval.models"]\n')[1].splitlines()[0].split(" = ")
    assert EntryPoint(name, json.loads(target), "").load() is get_model(name) is PymoeLM
    assert get_model("dummy").__name__ == "DummyLM"


@pytest.mark.parametrize("case", ["qwen3moe", "qwen35moe", "gpt-oss"])
def test_scores_are_the_library_s_under_the_schedule(case):
    pairs = [(SHOTS + question, choice) for choice in CHOICES for question in QUESTIONS]
    plain, found = pymoe.load(model_path(case), threads=1, ctx_size=512, cache_ram=0), {}
    for count in 1, 2:
        text = f"model={model_path(case)},expert_layers={count},threads=1,ctx_size=512"
        lm = PymoeLM.create_from_arg_string(text, {"batch_size": 1, "device": "cuda:0"})
        found[count] = [logprob for logprob, _ in lm.loglikelihood(requests(*pairs))]
        assert found[count] == [plain.score(context, [choice], count)[0] for context, choice in pairs]
    assert found[1] != found[2]


def test_a_prompt_s_schedule_holds_for_the_context_alone(model):
    ((found, _),) = PymoeLM(model, 1, prompt_expert_layers=3).loglikelihood(requests((QUESTIONS[0], CHOICES[2])))
    assert [found] == model.score(QUESTIONS[0], CHOICES[2:], 1, prompt_expert_layers=3)
    assert [found] not in [model.score(QUESTIONS[0], CHOICES[2:], count) for count in (1, 3)]


def test_a_shared_prefix_is_evaluated_once_and_requests_share_steps(monkeypatch):
    lm, steps, advance = PymoeLM(MODEL, threads=1, ctx_size=512), [], Runner._advance
    monkeypatch.setattr(Runner, "_advance", lambda *a, **k: steps.append(a[1]) or advance(*a, **k))
    pairs = [(SHOTS + question, choice) for choice in CHOICES for question in QUESTIONS]
    lm.loglikelihood(requests(*pairs))
    shared = len(lm.model.tokenize(SHOTS))
    own = sum(len(lm.model.tokenize(context + choice)) - shared for context, choice in pairs)
    assert shared < sum(len(piece.ids) for step in steps for piece in step) <= shared + own
    assert max(map(len, steps)) > 1


def test_greedy_continuations_empty_contexts_and_trailing_space(model):
    lm, context = PymoeLM(model), model.tokenize("the")
    best = model.generate(context, 3, temperature=0, ignore_eos=True).tokens
    other = [*best[:2], (best[2] + 1) % 200]
    assert [score[1] for _, score in sorted(lm._scores([(context, best), (context, other)]))] == [True, False]
    empty, spaced, nothing = lm.loglikelihood(requests(("", "tide"), ("the ", "tide"), ("the", "")))
    assert empty[0] == model.score([lm._start()], ["tide"])[0]
    assert (spaced[0], nothing) == (model.score("the", [" tide"])[0], (0, True))


def test_a_text_longer_than_the_context_is_scored_in_windows_or_cut(model):
    whole, short = PymoeLM(model), PymoeLM(MODEL, threads=1, ctx_size=17)
    ids, start = model.tokenize(SHOTS, add_special=False)[:32], [whole._start()]
    text = requests((model.detokenize(ids),))
    assert whole.loglikelihood_rolling(text) == model.score(start, [ids])
    windows = model.score(start, [ids[:16]])[0] + model.score(ids[15:16], [ids[16:]])[0]
    assert short.loglikelihood_rolling(text) == [pytest.approx(windows)]
    with pytest.warns(UserWarning, match="cut to fit"):
        ((cut, _),) = short.loglikelihood(requests((SHOTS + "a", " b")))
    scored = model.tokenize(" b", add_special=False)
    assert cut == model.score(model.tokenize(SHOTS + "a")[len(scored) - 17 :], [scored])[0]


def test_generation_runs_under_the_same_schedule(model):
    lm = PymoeLM(model, 1, expert_rescale=False)
    plain, stop = model.make_schedule(1, rescale=False), list("aeiou")
    settings = {"until": stop, "max_gen_toks": 20}
    wanted = [model.generate(q, 20, stop=stop, temperature=0, expert_layers=plain).text for q in QUESTIONS]
    assert lm.generate_until(requests(*((question, settings) for question in QUESTIONS))) == wanted
    assert wanted != [model.generate(question, 20, stop=stop, temperature=0).text for question in QUESTIONS]
    assert model.schedule == model.file_schedule and lm.get_model_info()["schedule"] == plain.document()
    sampled = model.generate("a", 20, temperature=2, seed=1, top_k=0, top_p=1, min_p=0, expert_layers=plain).text
    assert lm.generate_until(requests(("a", {"temperature": 2, "seed": 1, "max_new_tokens": 20}))) == [sampled]
    for name, message in ("expert_layers", "give it in --model_args"), ("num_beams", "not a sampling setting"):
        with pytest.raises(pymoe.InputError, match=message):
            lm.generate_until(requests(("a", {name: 2})))


def test_the_chat_template_is_the_model_s():
    source = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }};{% endfor %}{{ '<assistant>' * add_generation_prompt }}"
    )
    lm, asked = PymoeLM(MODEL, threads=1, chat_template=source), [{"role": "user", "content": "Hi"}]
    assert lm.apply_chat_template(asked) == "<user>Hi;<assistant>"
    assert lm.apply_chat_template([*asked, {"role": "assistant", "content": "So"}], False) == "<user>Hi;<assistant>So"


@pytest.mark.slow
def test_lm_eval_s_command_on_a_local_task(model, tmp_path):
    rows = [{"text": text, "label": label} for label, text in enumerate(QUESTIONS)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_target": "label", "doc_to_choice": [each.strip() for each in CHOICES]}
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    flags = "--model", "pymoe", "--model_args", f"model={MODEL},expert_layers='0:1,1-2:2',threads=1"
    flags += "--tasks", "local", "--include_path", ".", "--log_samples", "--output_path", "out"
    offline = os.environ | {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    subprocess.run([sys.executable, "-m", "pymoe.lm_eval", *flags], cwd=tmp_path, env=offline, check=True)
    samples = next(tmp_path.glob("out/*/samples_*.jsonl")).read_text().splitlines()
    found = [[float(logprob) for logprob, _ in json.loads(line)["filtered_resps"]] for line in samples]
    assert found == [model.score(question, CHOICES, [1, 2, 2]) for question in QUESTIONS]
