import argparse
import io
import json
import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest
from golden_models import model_path
from live_server import CHAT, HELLO, TEMPLATE, dictate

import pymoe
from pymoe.cli import chat, serve
from pymoe.cli.main import main
from pymoe.generation.sampler import Sampler

MODEL = str(model_path("qwen3moe"))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_serve_answers_and_leaves_quietly(how, tmp_path):
    (tmp_path / "chat.jinja").write_text("xyz")
    flags = ["--port", "0", "-t", "1", "-lec", "0", "-a", "tiny", "--chat-template-file", str(tmp_path / "chat.jinja")]
    command = [sys.executable, "-m", "pymoe", "serve", MODEL, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.fullmatch(r"serving tiny at (http://127.0.0.1:\d+)\n", process.stderr.readline())[1]
            reply = httpx.post(url + CHAT, json={"messages": HELLO, "max_tokens": 1}, timeout=60, trust_env=False)
        finally:
            process.send_signal(how)
        assert re.fullmatch(rf"POST {CHAT} 200 in [\d.]+ s, prompt 3 \(0 cached\), reply 1\n", process.stderr.read())
        assert process.wait() == 0
    assert (reply.json()["usage"]["prompt_tokens"], set(reply.json()["expert_layers"])) == (3, {0})


def test_serve_refuses_bad_settings(capsys, monkeypatch):
    def error(*flags):
        assert main(["serve", MODEL, "--port", "0", *flags]) == 1
        return capsys.readouterr().err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in error("--port", str(taken.getsockname()[1]))
    assert "port is 70000" in error("--port", "70000")
    assert "parallel replies is 0" in error("--parallel", "0")
    assert "--max-queue is -1" in error("--max-queue", "-1")
    assert "API key is empty" in error("--api-key", "")
    monkeypatch.setattr(serve, "find_spec", lambda name: None)
    assert "pip install 'pymoe-runtime[serve]'" in error()


def test_keys_come_from_flags_files_and_the_environment_and_never_amount_to_none(tmp_path, monkeypatch):
    def keys(*flags):
        serve.add_arguments(parser := argparse.ArgumentParser())
        return serve._api_keys(parser.parse_args(flags))

    (path := tmp_path / "keys").write_bytes("# ours\r\n\r\nx,y \r\nz".encode("utf-8-sig"))
    monkeypatch.setenv("PYMOE_API_KEY", "d, e")
    assert keys("--api-key", "a,b", "--api-key", "c") == ["a", "b", "c"]
    assert keys("--api-key-file", str(path)) == ["d", "e", "x,y", "z"]
    path.write_text("# none yet\n")
    for flags in ("--api-key-file", str(path)), ("--api-key", ","), ("--api-key", "a b"):
        with pytest.raises(pymoe.InputError, match="API key is empty or has spaces"):
            keys(*flags)


def converse(monkeypatch, capsys, typed, *flags):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
    assert main(["chat", MODEL, "-t", "1", "--override-kv", f"tokenizer.chat_template=str:{TEMPLATE}", *flags]) == 0
    return capsys.readouterr()


def test_chat_keeps_its_history_until_the_schedule_changes(monkeypatch, capsys):
    dictate(monkeypatch, pymoe.load(MODEL), "<think>Hm</think>Yés")
    typed = "One\\\nmore\n\nTwo\n/experts 99\n/experts 1\nThree\n/clear\nFour\n/what\n/exit\nFive\n"
    out, err = converse(monkeypatch, capsys, typed)
    assert out == "Yés\n" * 4 and err.count("Hm") == 4
    assert "cannot run 99 experts" in err and "experts: 1, rescaled\n" in err and "no command /what" in err
    turns = [tuple(map(int, turn)) for turn in re.findall(r"prompt: (\d+) .*, (\d+) cached; reply: (\d+) at", err)]
    assert turns[1][1] == sum(turns[0]) - 1 and turns[2][1] == 0
    assert sum(turns[3]) < sum(turns[0])


def test_ctrl_c_stops_the_reply_and_not_the_chat(monkeypatch, capsys):
    [letter], calls = pymoe.load(MODEL).tokenize("x"), []

    def sample(*_):
        calls.append(None)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return letter

    monkeypatch.setattr(Sampler, "sample", sample)
    out, err = converse(monkeypatch, capsys, "One\nTwo\n", "-n", "5")
    assert out == "xx\nxxxxx\n" and err.count("stopped") == 1


def test_a_message_that_does_not_fit_is_left_out(monkeypatch, capsys):
    _, err = converse(monkeypatch, capsys, "z" * 99 + "\nHi\n", "-c", "60", "-n", "2")
    assert "the context holds 60" in err and "reply: " in err


def test_the_commands_of_chat(monkeypatch, capsys, tmp_path):
    dictate(monkeypatch, pymoe.load(MODEL), "Yes")
    (notes := tmp_path / "my notes.txt").write_bytes("Tide\r\n".encode("utf-16"))
    typed = f"/regen\n/system Be brief.\n/read '{notes}'\nOne\n/regen\n/save {notes}\n/save {tmp_path}/chat.json\n/?\n"
    out, err = converse(monkeypatch, capsys, typed)
    assert out == "Yes\n" * 2 and "no reply to write again" in err and "is an input" in err and "/regen  " in err
    assert [m["content"] for m in json.loads((tmp_path / "chat.json").read_text())] == [
        "Be brief.",
        "Tide\n\n\nOne",
        "Yes",
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_from_windows_is_read_as_a_plain_one(encoding):
    script = "/experts 2\r\nfirst \\\r\nsecond\r\n".encode(encoding)
    done = subprocess.run([sys.executable, "-m", "pymoe", "chat", MODEL, "-n", "1"], input=script, capture_output=True)
    assert b"experts: 2" in done.stderr and done.stderr.count(b"reply:") == 1


def test_piped_bytes_that_are_not_utf8_end_the_chat(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("/clear\ncafé\n".encode("cp1252"))))
    assert main(["chat", MODEL, "-t", "1", "-n", "1"]) == 1
    assert capsys.readouterr() == ("", "pymoe: error: standard input is not valid UTF-8 in line 2; save it as UTF-8\n")


def test_pasted_lines_are_one_message():
    from prompt_toolkit.application import create_app_session
    from prompt_toolkit.input import create_pipe_input

    with create_pipe_input() as keys, create_app_session(keys):
        keys.send_text("\x1b[200~Fix this:\rdef f(x):\x1b[201~\r\x04")
        assert list(chat._typed_lines()) == ["Fix this:\ndef f(x):"]
