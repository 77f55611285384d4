"""`pymoe run`."""

import argparse
import json
import os
import sys

import numpy as np
import pytest
from command_line import command, error_line, json_output, output
from golden_models import model_path

import pymoe
from pymoe.cli import console, run
from pymoe.cli.main import main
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


def test_fewer_experts_are_rescaled_and_the_report_says_which_ran(model):
    for flags, rescale, words in ([], True, "1, rescaled"), (["--no-expert-rescale"], False, "1, plain top-k"):
        _, out, err = command(*GREEDY, "--raw", "-lec", 1, *flags, "--json")
        wanted = model.generate(PROMPT, 12, temperature=0, expert_layers=model.make_schedule(1, rescale=rescale))
        assert (json.loads(out)["tokens"], json.loads(out)["expert_rescale"]) == (wanted.tokens, rescale)
        assert err.endswith(f"; experts: {words}\n")


def test_logit_biases_add_up(model):
    first, second = json_output(*GREEDY, "--raw", "--ignore-eos")["tokens"][0], 77
    assert first not in json_output(*GREEDY, "--raw", "-l", f"{first}-inf")["tokens"]
    assert json_output(*GREEDY, "-l", f"{second}+1e3")["tokens"] == [second] * 12
    assert (
        json_output(*GREEDY, "-l", f"{second}+1e3", "--logit-bias", f"{second}-1000")["text"]
        == json_output(*GREEDY)["text"]
    )


def test_dry_flags_are_the_library_s_settings(model):
    flags = "--dry-multiplier", 50, "--dry-base", 2, "--dry-allowed-length", 1, "--dry-penalty-last-n", -1
    flags += "--dry-sequence-breaker", "e", "--dry-sequence-breaker", "none", "--dry-sequence-breaker", "\\n"
    settings = {"dry_multiplier": 50, "dry_base": 2, "dry_allowed_length": 1, "dry_penalty_last_n": -1}
    wanted = model.generate(PROMPT, 80, temperature=0, ignore_eos=True, dry_sequence_breakers=["\n"], **settings).tokens
    line = *GREEDY, "--raw", "-n", 80, "--ignore-eos"
    assert json_output(*line, *flags)["tokens"] == wanted != json_output(*line)["tokens"]


def test_samplers_that_are_left_out_are_off(model):
    found = json_output("run", MODEL, "--raw", "-p", PROMPT, "-n", 40, "-s", 7, "--samplers", "top_k;typ_p;temp;xtc")
    assert found["tokens"] == model.generate(PROMPT, 40, seed=7, top_p=1, min_p=0).tokens


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("--rope-scale 4", {"scaling.factor": 4.0}),
        ("--rope-freq-scale 0.25 --rope-freq-base 500", {"scaling.factor": 4.0, "freq_base": 500.0}),
        (
            "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 16 --yarn-beta-fast 2 --yarn-beta-slow -1",
            {
                "scaling.type": "yarn",
                "scaling.factor": 4.0,
                "scaling.original_context_length": 16,
                "scaling.yarn_beta_fast": 2.0,
            },
        ),
    ],
)
def test_rope_flags_stand_for_keys(model, flags, keys):
    text, changed = PROMPT * 20, pymoe.load(MODEL, override_kv={f"qwen3moe.rope.{key}": keys[key] for key in keys})
    found = json_output("perplexity", MODEL, "-p", text, "-c", 32, *flags.split())["perplexity"]
    assert (
        found
        == changed.perplexity(text, ctx_size=32).perplexity.value
        != model.perplexity(text, ctx_size=32).perplexity.value
    )


def test_a_slow_pipe_is_read_to_its_end_and_follows_the_other_texts(model, monkeypatch, tmp_path):
    (tmp_path / "file").write_text("then")
    reader, writer = os.pipe()

    def write_when_awaited(message):
        assert "waiting for the end of standard input" in message
        with open(writer, "w") as pipe:
            pipe.write("last")

    monkeypatch.setattr(console, "_PATIENT_SECONDS", 0.01)
    monkeypatch.setattr(console, "note", write_when_awaited)
    with open(reader) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        found = json_output(*GREEDY, "--raw", "-f", tmp_path / "file")
    assert found["prompt_tokens"] == model.tokenize(f"{PROMPT}\n\nthen\n\nlast")


def test_a_later_run_finds_its_prompt_in_the_cache_folder(tmp_path):
    line = "run", MODEL, "--raw", "-p", PROMPT * 30, "-n", 8, "--temp", 0
    plain, first, second = json_output(*line), *(json_output(*line, "--cache-dir", tmp_path / "c") for _ in "12")
    assert plain["tokens"] == first["tokens"] == second["tokens"]
    assert (first["cached_tokens"], second["cached_tokens"]) == (0, len(plain["prompt_tokens"]) - 1)


@pytest.mark.parametrize(("repeats", "terminal", "shown"), [(200, True, True), (200, False, False), (2, True, False)])
def test_a_long_prompt_has_a_progress_bar_on_a_terminal(repeats, terminal, shown, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    assert main(["run", str(MODEL), "--raw", "-p", "a Z " * repeats, "-n", "1", "-c", "2048", "-t", "1"]) == 0
    assert ("prompt:   0%" in capsys.readouterr().err) == shown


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
        (["--raw", "--chat-template-file", __file__], "need the chat template"),
        (["-sys", "x", "-sysf", __file__], "not allowed with"),
        (["-sys", "caf\udce9"], "-sys is not valid UTF-8"),
        (["--chat-template-file", os.devnull], "is empty"),
        (["-j", '{"type": }'], "line 1 column 10"),
        (["-l", "5"], "expected a token id and an amount"),
        (["--samplers", "temperature;top_k"], "in that order"),
        (["--samplers", "temperature", "--top-k", 1], "--top-k needs top_k"),
        (["--reasoning-format", "none"], "does not support"),
        (["--yarn-orig-ctx", 16], "original_context_length' would have no effect"),
        (["--override-kv", "qwen3.expert_used_count=int:1"], "was qwen3moe.expert_used_count meant"),
        (["-t", 0], "threads is 0"),
        (["-c", 4, "-lec", 1], "but the context holds 4"),
    ],
)
def test_mistakes_are_one_line(flags, message):
    assert message in error_line(*GREEDY, *flags)
