"""Every flag of every command takes effect or is refused. The parsers list them, so a new one needs an example here.

A flag takes effect if it changes what the command prints, writes, or hands to the library. What the library then does
with its arguments is tested from the library's own tables.
"""

import argparse
import io
import json
import os
import pkgutil
import re
import shutil
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
from command_line import command
from golden_models import model_path
from small_models import pending

import pymoe
from pymoe.cli.main import COMMANDS
from pymoe.engine.engine import Engine
from pymoe.files.writer import write_gguf
from pymoe.quality.compression.compress import Compression
from pymoe.quality.report import Tuning

MODEL, TEXT = model_path("qwen3moe"), "A router sends each token to a few experts. " * 3
#: The least that each command needs. It is left out where it clashes with the flag in question.
LINES = {
    "run": [MODEL, "-p", "Hi", "-n", 1, "-s", 1],
    "chat": [MODEL, "-n", 1, "-s", 1],
    "serve": [MODEL],
    "perplexity": [MODEL, "-p", TEXT, "-c", 16],
    "tune": [MODEL, "--budget", 0.5, "-o", "out.json"],
    "trace": [MODEL, "-p", "Hi", "-o", "out.json"],
    "graph": [MODEL, "-o", "out.dot"],
    "inspect": [MODEL],
    "models": [],
    "convert": [MODEL, "-o", "out.gguf"],
    "schedule": [MODEL, 2, "-o", "out.gguf"],
    "prune": [MODEL, "-p", TEXT, "-c", 16, "--keep", 6, "-o", "out.gguf"],
    "tokenize": [MODEL, "-p", "<|user|>"],
}
#: By a flag's long spelling: its value, and after a bar, other flags without which it has nothing to act on.
EXAMPLES = {
    **dict.fromkeys(["--prompt", "--system-prompt", "--reverse-prompt", "--alias", "--api-key", "--remove"], "x" * 40),
    **dict.fromkeys(["--file", "--system-prompt-file", "--chat-template-file", "--api-key-file"], "text"),
    **dict.fromkeys(["--model", "--against", "--model-draft"], "other.gguf"),
    **dict.fromkeys(["--expert-layers", "--prompt-expert-layers", "--layer", "--chunks", "--repeat-last-n"], "1"),
    **dict.fromkeys(["--n-predict", "--top-k", "--seed", "--reasoning-budget", "--parallel", "--max-queue"], "3"),
    **dict.fromkeys(["--threads", "--port", "--keep", "--dry-allowed-length", "--dry-penalty-last-n"], "5"),
    **dict.fromkeys(["--temp", "--top-p", "--min-p", "--repeat-penalty", "--presence-penalty", "--budget"], "0.3"),
    **dict.fromkeys(["--frequency-penalty", "--dry-multiplier", "--max-kl"], "0.3"),
    **dict.fromkeys(["--dry-base", "--rope-scale", "--rope-freq-scale", "--rope-freq-base"], "2"),
    **dict.fromkeys(["--yarn-orig-ctx", "--yarn-beta-fast", "--yarn-beta-slow"], "2 | --rope-scaling yarn"),
    **dict.fromkeys(["--memory-budget", "--cache-ram", "--size", "--bytes-per-token"], "30M"),
    **dict.fromkeys(["--cache-type-k", "--cache-type-v"], "q8_0"),
    "--ctx-size": "32",
    "--output": "second.{suffix}",
    "--chart": "out.svg | --expert-floor 0.3",
    "--expert-floor": "0.9",
    "--expert-rescale": "| --expert-floor 0.3",
    "--override-kv": "qwen3moe.expert_used_count=int:1",
    "--prefer-resident": "1 | --memory-budget 30M",
    "--repack": "1",
    "--rope-scaling": "yarn | --rope-scale 2",
    "--tools": "tools.json",
    "--json-schema": "{}",
    "--reasoning": "off",
    "--reasoning-effort": "low",
    "--chat-template-kwargs": '{"a":1}',
    "--control-vector": "vector.gguf",
    "--control-vector-scaled": "vector.gguf:2",
    "--control-vector-layer-range": "2 2 | --control-vector vector.gguf",
    "--draft": "off",
    "--cache-dir": "prefixes",
    "--cache-dir-size": "1G | --cache-dir prefixes",
    "--dry-sequence-breaker": "none",
    "--logit-bias": "5+1",
    "--samplers": "top_k",
    "--host": "localhost",
    "--cors-origins": "*",
    "--type": "Q8_0",
    "--imatrix": "text",
    "--grammar": 'root::="a"',
    "--image-max-tokens": "9",
    **dict.fromkeys(
        ["--grammar-file", "--lora", "--mmproj", "--image", "--embedding-model", "--reranker-model"], "text"
    ),
}
#: These say what holds anyway, or describe a run in ways that a plain description of the model does not show.
DEFAULTS = {("tokenize", "--json"), ("tokenize", "--no-bos")}
DEFAULTS |= {("inspect", flag) for flag in ("--threads", "--repack", "--no-repack", "--prefer-resident")}
#: Library calls whose arguments are noted. Those with a stand-in would take long, or never return.
WATCHED = {
    "pymoe.cli.options.load": None,
    "pymoe.model.Model.submit": None,
    "pymoe.model.Model.trace": None,
    "pymoe.model.Model.tune": lambda model, *_, **__: Tuning(model.schedule, ROWS, ROWS, []),
    "pymoe.cli.tune.write_chart": lambda *_, **__: None,
    "pymoe.cli.perplexity.write_chart": lambda *_, **__: None,
    "pymoe.cli.options.Engine": None,
    "pymoe.convert.conversion.Conversion": None,
    "pymoe.quality.compression.compress.compress": lambda *_: Compression(1, 1, 1, 1, 1),
    "pymoe.serve.server.listen": lambda *_: nullcontext(),
    "pymoe.serve.server.Server": lambda *_, **__: MagicMock(),
    "pymoe.serve.server.RequestLog": lambda: MagicMock(level=99),
    "pymoe.serve.service.Service": None,
    "pymoe.serve.search.Search": lambda *_: None,
}
FIGURES = "cost mean_experts kl_divergence kl_divergence_stderr top1_agreement prefill_speedup decode_speedup"
ROWS = {name: dict.fromkeys(FIGURES.split(), 1) for name in ("trained", "uniform", "uniform_rescaled", "tuned")}


def described(value):
    """Equal for arguments that mean the same, and free of addresses."""
    if isinstance(value, pymoe.Model):
        return repr(value.schedule), value.ctx_size
    if isinstance(value, argparse.Namespace):  # it would differ whether or not anything read it
        return None
    if isinstance(value, dict | list | tuple) and not isinstance(value, pymoe.Schedule):
        return [described(each) for each in (value.items() if isinstance(value, dict) else value)]
    return re.sub(r" at 0x\w+", "", repr(value))


@pytest.fixture
def outcome(tmp_path, monkeypatch):
    """Runs a line. Gives None if it is refused, and else all that it did."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYMOE_CACHE", str(tmp_path))
    monkeypatch.setattr("pymoe.serve.failures.log", MagicMock())
    Path("text").write_text(TEXT.replace(" ", "_"))
    Path("tools.json").write_text(json.dumps([{"type": "function", "function": {"name": "tide"}}]))
    shutil.copy(model_path("olmoe"), "other.gguf")
    width = Engine(MODEL, 1).config.integer("embedding_length")
    directions = {f"direction.{layer}": pending(np.ones(width, np.float32)) for layer in (1, 2)}
    write_gguf("vector.gguf", {"general.architecture": "controlvector"}, directions)
    inputs, calls = set(os.listdir()), []

    def watch(target, stand_in):
        real = stand_in or pkgutil.resolve_name(target)

        def watched(*arguments, **named):
            calls.append((target, described(arguments), described(named)))
            return real(*arguments, **named)

        monkeypatch.setattr(target, watched)

    for each in WATCHED.items():
        watch(*each)

    def run(*line):
        calls.clear()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
        status, out, err = command(*line)
        written = {name: Path(name).read_bytes() for name in set(os.listdir()) - inputs if os.path.isfile(name)}
        for name in written:
            os.remove(name)
        assert not status or err.splitlines()[-1].startswith("pymoe: error: ")
        return None if status else (re.sub(r'_seconds": [^,]+|estimated .*', "", out), written, list(calls))

    return run


def flags_of(name):
    """Each flag of a command, with the flags that exclude it."""
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"pymoe.cli.{name}").add_arguments(parser)
    for action in parser._actions:
        groups = [group._group_actions for group in parser._mutually_exclusive_groups if action in group._group_actions]
        if action.option_strings:
            yield action, {flag for rivals in groups for rival in rivals for flag in rival.option_strings}


def test_every_command_has_a_line():
    assert COMMANDS.keys() - LINES.keys() == {"bench", "doctor"}  # their output names every setting


@pytest.mark.parametrize("name", LINES)
def test_every_flag_takes_effect_or_is_refused(name, outcome):
    idle, baselines = set(), {}
    known = {flag for action, _ in flags_of(name) for flag in action.option_strings}
    for action, rivals in flags_of(name):
        flag = next(each for each in action.option_strings if each.startswith("--"))
        assert flag in EXAMPLES or action.nargs == 0, f"{flag} needs an example"
        line = LINES[name]
        suffix = line[-1].rpartition(".")[2] if "-o" in line else ""
        value, _, needed = EXAMPLES.get(flag, "").replace("{suffix}", suffix).partition("|")
        needed = tuple(needed.split()) if {*needed.split()[:1]} <= known else ()
        if needed not in baselines:
            baselines[needed] = outcome(name, *line, *needed)
            assert (needed or baselines[needed]) and baselines[needed] == outcome(name, *line, *needed)
        for rival in rivals & {*line}:
            line = line[: line.index(rival)] + line[line.index(rival) + 2 :]
        spelling = action.option_strings[1] if isinstance(action, argparse.BooleanOptionalAction) else flag
        found = outcome(name, *line[flag == "--model" :], *needed, spelling, *value.split())
        idle |= {(name, flag)} if found and found == baselines[needed] else set()
    assert idle <= DEFAULTS
