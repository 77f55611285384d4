"""Repositories and files as people publish them. The Hub is a mock on loopback, behind the real client."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from zlib import crc32

import numpy as np
import pytest
from golden_checkpoints import edit_json, unpack_checkpoint
from golden_models import model_path
from small_models import pending

import pymoe
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import rewrite, write_gguf
from pymoe.sources.names import choose_gguf
from pymoe.sources.paths import Source, resolve

MODEL = model_path("qwen3moe")


@pytest.fixture
def hub(tmp_path):
    hub = SimpleNamespace(files={}, about={}, broken=(), sent={})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, status = self.path.partition("/resolve/")[2].partition("/")[2], 200
            listing = {"id": "owner/repo", "sha": "a" * 40, "siblings": [{"rfilename": name} for name in hub.files]}
            if "*" in hub.broken or name in hub.broken or (name and name not in hub.files):
                return self.send_error(403)
            body = hub.files[name] if name else json.dumps(listing | hub.about).encode()
            headers = {"ETag": f'"{crc32(body)}"', "X-Repo-Commit": "a" * 40}
            if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                headers["Content-Range"] = f"bytes {part[1]}-{part[2]}/{len(body)}"
                status, body = 206, body[int(part[1]) : int(part[2]) + 1]
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                hub.sent[name] = hub.sent.get(name, 0) + len(body)
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0", "NO_PROXY": "*"}
        variables |= {name: str(tmp_path / name) for name in ("HF_HOME", "HF_HUB_CACHE", "PYMOE_CACHE")}
        hub.pymoe = lambda *words: subprocess.run(
            [sys.executable, "-m", "pymoe", *words], env=os.environ | variables, capture_output=True, text=True
        )
        hub.run = lambda name="owner/repo": hub.pymoe("run", "-hf", name, "-p", "Hi", "-n", "1", "-t", "1")
        yield hub
        server.shutdown()


def test_the_only_model_is_taken_listed_and_removed(hub):
    hub.files = {"m-MXFP4.gguf": MODEL.read_bytes(), "eagle3-m-Q8_0.gguf": b"", "MTP/m-Q4_K_M-MTP.gguf": b""}
    assert hub.run("hf.co/owner/repo").returncode == 0 and set(hub.sent) == {"", "m-MXFP4.gguf"}
    assert hub.run("owner/repo:Q4_K_M").stderr.endswith("choose among m-MXFP4\n")
    assert hub.run().returncode == 0
    (listed,) = json.loads(hub.pymoe("models", "--json").stdout)
    assert listed["bytes"] == MODEL.stat().st_size and hub.pymoe("models", "--remove", "owner/repo").returncode == 0
    assert not os.path.lexists(listed["path"]) and hub.pymoe("models").stdout == ""


def test_what_cannot_run_is_refused_before_its_weights(hub, tmp_path):
    folder = unpack_checkpoint("qwen3moe", tmp_path / "hf")
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "tokenizer.json"}
    assert "has no tokenizer.json" in hub.run().stderr
    edit_json(folder / "config.json", architectures=["NoSuchForCausalLM"])
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert "NoSuchForCausalLM" in hub.run("owner/other").stderr
    hub.files, hub.about = {"m.gguf": b"GGUF"}, {"gguf": {"architecture": "nosuch"}}
    assert "'nosuch'" in hub.run().stderr and set(hub.sent) == {"", "config.json"}


def test_shards_resume_after_a_try_without_the_hub(hub, tmp_path):
    file = ModelFile(MODEL)
    for number in range(2):  # the writer drops `split.` keys
        keys = (dict(file.metadata.typed) if not number else {}) | {"SPLIT.no": number, "SPLIT.count": 2}
        write_gguf(tmp_path / "shard", keys, dict(list(file.tensors.items())[number::2]))
        hub.files[f"Q4_K_M/m-0000{number + 1}-of-00002.gguf"] = (
            (tmp_path / "shard").read_bytes().replace(b"SPLIT.", b"split.")
        )
    for broken, status in (list(hub.files)[1:], 1), ("*", 1), ((), 0):
        hub.broken = broken
        assert hub.run().returncode == status


def test_inspect_reads_only_headers(hub):
    paths = {"m-BF16.gguf": model_path("gemma4-moe"), "m-Q8_0.gguf": model_path("gpt-oss")}
    hub.files = {name: path.read_bytes() for name, path in paths.items()}
    facts = json.loads(hub.pymoe("inspect", "owner/repo", "--json").stdout)
    local = json.loads(hub.pymoe("inspect", paths["m-BF16.gguf"], "--json").stdout)
    row = next(row for row in facts["quantizations"] if row["name"] == "m-BF16")
    assert (row["bytes"], row["bytes_per_token"], row["fits"]) == (
        local["tensor_bytes"],
        local["bytes_per_token"],
        True,
    )
    assert facts["architecture"] == "gpt-oss" and facts.keys() == local.keys() and row["tokens_per_second"] > 0
    assert all(hub.sent[name] < len(content) for name, content in hub.files.items())


@pytest.mark.parametrize(
    ("name", "type"),
    [
        ("hf.co/owner/repo:q8_0", "Q8_0"),
        ("https://huggingface.co/owner/repo/", "Q4_K_M"),
        ("https://huggingface.co/owner/repo/tree/main", "Q4_K_M"),
        ("https://huggingface.co/owner/repo/tree/main/UD-Q4_K_XL", "UD-Q4_K_XL"),
        ("https://huggingface.co/owner/repo/resolve/main/Q8_0/m-Q8_0-00002-of-00003.gguf?download=true", "M-Q8_0"),
        ("huggingface.co/owner/repo/blob/main/m.Q2_K.gguf", "M.Q2_K"),
    ],
)
def test_names_as_people_paste_them(name, type):
    assert (Source.parse(name).place, Source.parse(name).type) == ("owner/repo", type)


@pytest.mark.parametrize(
    "names", [["Q4_K_M/m.gguf"], ["m.gguf", "config.json"], ["m-UD-Q4_K_XL.gguf", "mmproj-F16.gguf", "mtp-m.gguf"]]
)
def test_a_folder_gives_its_model(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert resolve(tmp_path) == resolve(f"{tmp_path}:Q8_0") == tmp_path / names[0]
    assert choose_gguf("here", [*names, "mtp-m.gguf"], None, heads=True) == ["mtp-m.gguf"]


def test_fp8_matrices_give_the_logits_of_their_values(isa, tmp_path):
    name = "blk.0.attn_output.weight"
    codes = np.resize(
        np.array([code for code in range(256) if code & 127 != 127], np.uint8), ModelFile(MODEL).tensors[name].shape
    )
    exponents, fractions = (codes >> 3 & 15).astype(int), codes & 7
    values = np.where(codes >> 7, -1, 1) * np.where(
        exponents, (8 + fractions) * 2.0 ** (exponents - 10), fractions / 512
    )
    logits = []
    for tensor in pending(codes, "F8_E4M3"), pending(values.astype(np.float32)):
        rewrite(
            ModelFile(MODEL),
            tmp_path / "m.gguf",
            None,
            {name: tensor, "blk.0.attn_output.scale": pending(np.float32([0.01]))},
        )
        logits.append(pymoe.load(tmp_path / "m.gguf").logits([1, 2, 3]))
    assert np.array_equal(*logits)
