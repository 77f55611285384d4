"""Running `pymoe` in this process, and a stand-in for llama-bench."""

import contextlib
import io
import json
import shlex
import sys
from pathlib import Path

from pymoe.cli.main import main


def command(*arguments):
    """The exit status, stdout and stderr."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return status, out.getvalue(), err.getvalue()


def output(*arguments):
    status, out, err = command(*arguments)
    assert status == 0, err
    return out


def json_output(*arguments):
    return json.loads(output(*arguments, "--json"))


def error_line(*arguments):
    """The one line of a command that must fail."""
    status, out, err = command(*arguments)
    assert status in (1, 2) and not out
    assert err.startswith("pymoe: error: ") and err.count("\n") == 1, err
    return err


def mock_peer(folder, kind):
    """A program that behaves as `mock_llama_bench.py` says, and logs its arguments beside itself."""
    path = folder / kind
    words = [sys.executable, "-IS", str(Path(__file__).with_name("mock_llama_bench.py")), kind, f"{path}.log"]
    path.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    path.chmod(0o755)
    return path
