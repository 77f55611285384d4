"""Answers held to a class, a regular expression or a grammar; and functions as tools."""

import re
from typing import Literal

import pydantic
import pytest
from command_line import error_line, output
from golden_models import model_path
from live_server import CHAT, HELLO, TEMPLATE, serving

import pymoe

MODEL, PLAIN = model_path("qwen3moe"), TEMPLATE.replace("<think>", "").replace("</think>", "")
GRAMMARS = {"gbnf": 'root ::= ("ab" | "cd"){2} [0-9]', "lark": 'start: PAIR PAIR /[0-9]/\nPAIR: "ab" | "cd"'}


class Tide(pydantic.BaseModel):
    kind: Literal["ebb", "flood"]
    is_spring: bool


def moon(phase: Literal["new", "full"], visible: bool = True) -> str:
    """Describe the moon."""
    return phase


@pytest.fixture(scope="module")
def model():
    return pymoe.load(MODEL, threads=1, chat_template=PLAIN)


@pytest.mark.parametrize("seed", range(3))
def test_a_class_a_regex_and_grammars_hold(model, seed):
    assert isinstance(model.chat(HELLO, max_tokens=300, response_format=Tide, seed=seed).parsed, Tide)
    assert model.chat(HELLO, max_tokens=2, response_format=Tide, seed=seed).parsed is None
    for pattern in r"\d{3}-[a-c]{2}", re.compile("yes|no", re.IGNORECASE):
        assert re.fullmatch(pattern, model.generate("Hi", 30, regex=pattern, seed=seed).text)
    for grammar in GRAMMARS.values():
        assert re.fullmatch("(ab|cd){2}[0-9]", model.chat(HELLO, max_tokens=30, grammar=grammar, seed=seed).content)


def test_a_function_is_a_tool(model):
    (call, *_) = model.chat(HELLO, [moon], 300, tool_choice="required", parallel_tool_calls=False, seed=0).tool_calls
    assert call.name == "moon" and moon(**call.arguments) in ("new", "full")


@pytest.mark.parametrize(
    "options", [{"regex": "("}, {"grammar": "root ::= missing"}, {"regex": 5}, {"regex": "a", "grammar": "b"}]
)
def test_a_bad_shape_is_refused(model, options):
    with pytest.raises(pymoe.InputError, match=r"regex|grammar|regular"):
        model.generate("Hi", 3, **options)


def test_commands_and_requests_take_them(tmp_path):
    (path := tmp_path / "pairs.gbnf").write_text(GRAMMARS["gbnf"], "utf-8-sig", newline="\r\n")
    assert re.fullmatch("(ab|cd){2}[0-9]\n", output("run", MODEL, "-p", "Hi", "--grammar-file", path))
    assert "expected one" in error_line("run", MODEL, "-p", "Hi", "--grammar-file", path, "--grammar", "a")
    with serving(template=PLAIN) as server:
        for fields, pattern in [
            ({"grammar": GRAMMARS["gbnf"]}, "(ab|cd){2}[0-9]"),
            ({"guided_regex": "x{3}"}, "xxx"),
            ({"structured_outputs": {"choice": ["a.b (c)", "é/*"]}}, r"a\.b \(c\)|é/\*"),
        ]:
            reply = server.http.post(CHAT, json={"messages": HELLO, "max_tokens": 40} | fields).json()
            assert re.fullmatch(pattern, reply["choices"][0]["message"]["content"])
