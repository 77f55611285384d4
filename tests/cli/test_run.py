"""`pymoe run`."""

import argparse
import json

import numpy as np
import pytest
from command_line import command, error_line, json_output, output
from golden_models import model_path

import pymoe
from pymoe.cli import run
from pymoe.generation.sampler import Sampler
from pymoe.sources.paths import DEFAULT_MODEL

MODEL = model_path("qwen3moe")
PROMPT = "the experts"
GREEDY = ("run", MODEL, "-p", PROMPT, "-n", 12, "--temp", 0)
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n{% if enable_thinking is false %}</think>{% endif %}"
)


@pytest.fixture(scope="module")
def model():
    return pymoe.load(MODEL)


def test_raw_text_is_continued_as_by_generate(model):
    wanted = model.generate(PROMPT, 12, temperature=0, expert_layers=[1, 3, 2])
    arguments = *GREEDY, "--raw", "-lec", "1,3,2"
    found = json_output(*arguments)
    assert pymoe.Completion(*(found[name] for name in ("text", "tokens", "prompt_tokens", "finish_reason"))) == wanted
    assert found["schedule"] == [1, 3, 2]
    _, out, err = command(*arguments)
    assert out == wanted.text + "\n" and "decode: 11 at" in err


def test_the_template_is_applied(model):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": PROMPT}]
    found = json_output(*GREEDY, "-sys", "Be brief.")
    assert found["prompt_tokens"] == model.apply_template(messages)
    assert found["text"] == model.chat(messages, max_tokens=12, temperature=0).content


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *{"temperature": 3.0, "top-k": 2, "top-p": 0.2, "min-p": 0.8, "seed": 8}.items(),
        *{"repeat-penalty": 9.0, "presence-penalty": -9.0, "frequency-penalty": -9.0}.items(),
    ],
)
def test_each_sampling_flag_has_its_effect(model, flag, value):
    found = json_output("run", MODEL, "--raw", "-p", PROMPT, "-n", 40, "-s", 7, f"--{flag}", value)["tokens"]
    assert found == model.generate(PROMPT, 40, **{"seed": 7, flag.replace("-", "_"): value}).tokens
    assert found != model.generate(PROMPT, 40, seed=7).tokens


def script(monkeypatch, model, text):
    tokens = iter(model.tokenize(text))
    monkeypatch.setattr(Sampler, "sample", lambda *_: next(tokens))


def test_reasoning_stays_out_of_the_answer(model, monkeypatch):
    arguments = "run", MODEL, "-p", PROMPT, "--override-kv", f"tokenizer.chat_template=str:{THINKING}"
    script(monkeypatch, model, "Let me see.\n</think>\n\nFour.<|endoftext|>" * 2 + "Five.<|endoftext|>")
    _, out, err = command(*arguments)
    assert out == "Four.\n" and err.startswith("Let me see.\n")
    found = json_output(*arguments)
    assert (found["reasoning"], found["text"], found["finish_reason"]) == ("Let me see.", "Four.", "stop")
    assert output(*arguments, "--reasoning", "off") == "Five.\n"


@pytest.mark.parametrize("raw", [[], ["--raw"]])
def test_the_first_stop_string_ends_the_text(model, monkeypatch, raw):
    script(monkeypatch, model, "one, two; three. four")
    assert output("run", MODEL, "-p", PROMPT, *raw, "-r", "three", "--stop", "o; t") == "one, tw\n"


def test_only_plain_top_k_with_fewer_experts_gets_the_hint():
    flags = ["-lec", 2], ["-lec", 2, "--expert-rescale"], ["-lec", 4], []
    assert ["hint:" in command(*GREEDY, *each)[2] for each in flags] == [True, False, False, False]


def test_a_full_context_is_mentioned():
    _, out, err = command(*GREEDY, "--raw", "-c", 6, "--json")
    found = json.loads(out)
    assert len(found["prompt_tokens"] + found["tokens"]) == 6 and "context of 6 tokens is full" in err


def test_no_tokens_may_be_asked_for():
    assert json_output(*GREEDY, "-n", 0)["tokens"] == []


def test_the_model_may_be_left_out():
    run.add_arguments(parser := argparse.ArgumentParser())
    assert parser.parse_args(["-p", "Hi"]).model == DEFAULT_MODEL


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-c", 4], "but the context holds 4"),
        (["-n", -5], "-n is -5"),
        (["--temp", np.nan], "temperature is nan"),
        (["--raw", "-sys", "x"], "need the chat template"),
        (["--raw", "-p", ""], "the prompt has no tokens"),
        (["-t", 0], "threads is 0"),
        (["-c", 4, "-lec", 1], "but the context holds 4"),
    ],
)
def test_mistakes_are_one_line(flags, message):
    assert message in error_line(*GREEDY, *flags)
