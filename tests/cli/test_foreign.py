"""llama.cpp's command lines carry over, and no command replaces its input."""

import argparse
import json
import os
import signal
import subprocess
import sys
from importlib import import_module

import pytest
from command_line import command, error_line, json_output
from golden_checkpoints import unpack_checkpoint
from golden_models import model_path

from pymoe.cli import foreign
from pymoe.files.atomic import write_whole

MODEL = model_path("qwen3moe")
RUN = "-t", 1, "-n", 3, "--temp", 0, "-p", "Hello there"


def test_a_line_from_a_model_card_gives_the_same_reply_and_one_note():
    flags = [
        "--jinja",
        "-ngl",
        "99",
        "-fa",
        "on",
        "-ot",
        ".ffn_.*_exps.=CPU",
        "-cmoe",
        "-b",
        "512",
        "--no-mmap",
        "--dry-multiplier",
        "0",
        "--threads",
        "-1",
    ]
    status, out, err = command("run", "-m", MODEL, *flags, *RUN, "--json")
    assert (status, json.loads(out)["tokens"]) == (0, json_output("run", "-fa", MODEL, *RUN)["tokens"])
    assert err.count("note:") == 1 and "-ngl, -ot, -cmoe (pymoe runs on the CPU alone)" in err
    assert (
        json_output("run", MODEL, *RUN, "-no-cnv")["prompt_tokens"]
        == json_output("run", MODEL, *RUN, "--raw")["prompt_tokens"]
    )


@pytest.mark.parametrize("name", ["run", "chat", "serve", "bench", "perplexity"])
def test_other_flags_are_refused_under_their_own_names(name):
    import_module(f"pymoe.cli.{name}").add_arguments(own := argparse.ArgumentParser())
    for flag in {*foreign._REFUSED.split(), "--mirostat", "--no-such-flag"} - own._option_string_actions.keys():
        assert flag in error_line(name, MODEL, *(["-p", 8] if name in ("run", "perplexity") else []), flag, 2)
    assert "expected one" in error_line("run", MODEL, "-hf", "owner/repo", "-p", "a")


def test_piped_text_joins_the_prompt():
    line = [sys.executable, "-m", "pymoe", "run", MODEL, *RUN, "--json"]
    piped = subprocess.run(list(map(str, line)), input="notes\r\n".encode("utf-8-sig"), capture_output=True, check=True)
    assert (
        json.loads(piped.stdout)["prompt_tokens"]
        == json_output("run", MODEL, *RUN, "-p", "Hello there\n\nnotes\n")["prompt_tokens"]
    )


def test_bench_takes_several_models_and_schedules_and_names_its_settings():
    flags = "-p", 0, "-n", 2, "-r", 1, "-t", 1, "-lec", 1, "-lec", 2, "-ctk", "q8_0", "--expert-floor", 0.1
    rows = json_output("bench", MODEL, "-m", model_path("olmoe"), *flags)
    assert [(row["expert_layers"], row["type_k"]) for row in rows] == [("1", "q8_0"), ("2", "q8_0")] * 2
    assert len({row["model_size"] for row in rows}) == 2
    assert "-lec 2 -ctk q8_0 -ctv i16 --expert-floor 0.1" in command("bench", MODEL, *flags)[1]


def test_no_command_replaces_an_input_by_any_name(tmp_path):
    text, spec, folder = tmp_path / "text.html", tmp_path / "tuned.json", unpack_checkpoint("qwen3moe", tmp_path / "hf")
    (model := tmp_path / "model.gguf").write_bytes(MODEL.read_bytes())
    text.write_text("some words " * 200)
    spec.write_text('{"version": 1, "expert_layers": [1, 1, 1]}')
    for input, *line in [
        (text, "trace", model, "-f", text),
        (text, "prune", model, "-f", text, "--keep", 4),
        (model, "prune", model, "-f", text, "--keep", 4),
        (text, "tune", model, "-f", text, "--budget", 0.5),
        (spec, "schedule", model, spec),
        (model, "graph", model),
        (folder / "model.safetensors", "convert", folder),
    ]:
        before, link = input.read_bytes(), tmp_path / f"link{len(list(tmp_path.iterdir()))}.html"
        link.symlink_to(input)
        assert all("is an input" in error_line(*line, "-o", output) for output in (input, link))
        assert input.read_bytes() == before


def test_a_link_is_written_through(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "target")
    with write_whole(link) as file:
        file.write(b"new")
    assert link.is_symlink() and (tmp_path / "target").read_bytes() == b"new"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_partial_files_go_with_the_signal_or_with_the_next_writer(tmp_path, number):
    code = f"""if True:
        import os, signal, sys
        from pymoe.cli.main import main
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
        os.fsync = lambda _: os.kill(os.getpid(), {number.value})
        sys.exit(main(["schedule", "{MODEL}", "2", "-o", "{tmp_path}/out.gguf"]))"""
    assert subprocess.run([sys.executable, "-c", code]).returncode in (128 + number, -number)
    assert len(os.listdir(tmp_path)) == (number == signal.SIGKILL)
    with write_whole(tmp_path / "out.gguf") as live:
        live.write(bytes(1 << 16))
        with write_whole(tmp_path / "out.gguf"):
            assert len(os.listdir(tmp_path)) == 2
    assert os.listdir(tmp_path) == ["out.gguf"]


def test_a_misspelt_key_in_a_schedule_file_is_named(tmp_path):
    (spec := tmp_path / "s.json").write_text('{"version": 1, "expert_layers": [1, 1, 1], "expert_floors": 1, "by": 1}')
    status, _, err = command("run", MODEL, *RUN, "-lec", spec)
    assert (
        status == 0 and err.count("has the key") == 1 and "'expert_floors'" in err and "was expert_floor meant" in err
    )
