"""The examples in docs/routing.md, as written."""

import re
import shlex
from pathlib import Path

import pytest
from golden_models import model_path

from pymoe.cli.main import main

PAGE = (Path(__file__).parents[2] / "docs" / "routing.md").read_text("utf-8")


@pytest.mark.parametrize("case", ["granitemoe", "llama4", "deepseek3"])
def test_python_examples(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"path": model_path(case)}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, names)
    assert names["forced"].forced and (tmp_path / "trace.npz").exists()


def test_the_report_s_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = shlex.split(re.search(r"^pymoe (trace .*)", PAGE, re.MULTILINE)[1])
    command[1] = str(model_path("granitemoe"))
    template = "tokenizer.chat_template=str:USER {{ messages[0].content }}"
    assert main([*command, "--override-kv", template]) == 0
    assert '"U","S","E","R"' in (tmp_path / "report.html").read_text("utf-8")
