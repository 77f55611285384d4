"""What every command shares: one-line errors, exit statuses, text arguments and JSON."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from pymoe.cli.console import add_text_arguments, print_json, text_argument
from pymoe.cli.main import COMMANDS, main
from pymoe.errors import InputError, ModelError

ROOT = Path(__file__).parents[2]
ECHO = """
import sys, types
from pymoe.cli import console, main
main.COMMANDS["echo"] = "echo"
sys.modules["pymoe.cli.echo"] = types.SimpleNamespace(
    add_arguments=console.add_text_arguments, run=lambda args: print(console.text_argument(args))
)
sys.exit(main.main())
"""


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (ModelError("two\nlines \x1b[2J"), 1, "pymoe: error: two lines \\x1b[2J"),
        (MemoryError(), 1, "pymoe: error: out of memory"),
        (PermissionError(13, "Permission denied", "a.txt"), 1, "pymoe: error: a.txt: Permission denied"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_failures_are_one_line(error, status, line, monkeypatch, capsys):
    def run(args):
        raise error

    monkeypatch.setitem(COMMANDS, "fail", "fail")
    monkeypatch.setitem(sys.modules, "pymoe.cli.fail", SimpleNamespace(add_arguments=lambda parser: None, run=run))
    assert main(["fail"]) == status
    assert capsys.readouterr() == ("", f"{line}\n")


@pytest.mark.parametrize("argv", [["frobnicate"], ["convert"], ["convert", "m", "-o", "x", "--type", "Q9"]])
def test_usage_errors_are_one_line(argv, capsys):
    assert main(argv) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("pymoe: error: ")


def test_help_and_version_import_nothing_heavy():
    code = (
        "import sys; from pymoe.cli.main import main; main([]); main(['--version']); sys.exit('numpy' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT)
    assert all(name in output for name in COMMANDS)
    assert output.splitlines()[-1].startswith("pymoe 0.")


def test_any_text_passes_under_an_ascii_locale():
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", ECHO, "echo", "-p", "模型 é".encode()]
    assert subprocess.check_output(command, env=ascii_only, cwd=ROOT).decode() == "模型 é\n"


def test_a_closed_pipe_ends_the_command_in_silence():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", ECHO, "echo", "-f", "-"]
    result = subprocess.run(command, input=b"text", stdout=writer, stderr=subprocess.PIPE, cwd=ROOT)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_text_arguments(tmp_path):
    parser = argparse.ArgumentParser()
    add_text_arguments(parser)
    (tmp_path / "t").write_bytes("a\r\nb".encode("utf-16"))
    assert text_argument(parser.parse_args(["-f", str(tmp_path / "t")])) == "a\nb"
    with pytest.raises(InputError, match="UTF-8"):
        text_argument(parser.parse_args(["-p", "\udce9"]))


def test_json_is_strict(capsys):
    print_json({"ids": np.int32([1, 2]), "loss": (np.float32("nan"), 0.5), "path": Path("é")})
    assert capsys.readouterr().out == '{"ids": [1, 2], "loss": [null, 0.5], "path": "é"}\n'
