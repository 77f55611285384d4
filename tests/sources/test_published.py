"""Repositories and files as people publish them. The Hub is a mock on loopback, behind the real client."""

import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import huggingface_hub
import numpy as np
import pytest
from command_line import json_output, output
from golden_checkpoints import edit_json, read_safetensors, unpack_checkpoint, write_safetensors
from golden_models import ALL_CASES, model_path
from small_models import pending

import pymoe
from pymoe.errors import InputError, ModelError
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import rewrite, write_gguf
from pymoe.sources.names import choose_gguf
from pymoe.sources.paths import Source, resolve

MODEL = model_path("qwen3moe")


def listed():
    return {model["name"]: model["bytes"] for model in json_output("models")}


def test_the_only_model_is_taken_listed_and_removed(hub):
    hub.files = {"m-MXFP4.gguf": MODEL.read_bytes(), "eagle3-m-Q8_0.gguf": b"", "MTP/m-Q4_K_M-MTP.gguf": b""}
    output("run", "-hf", "hf.co/owner/repo", "-p", "Hi", "-n", 1, "-t", 1)
    assert set(hub.sent) == {"m-MXFP4.gguf"}
    with pytest.raises(ModelError, match=r"choose among m-MXFP4$"):
        resolve("owner/repo:Q4_K_M")
    assert listed() == {"owner/repo:Q4_K_M": MODEL.stat().st_size}
    output("models", "--remove", "owner/repo")
    assert not listed() and not hub.held()


def test_a_checkpoint_is_converted_and_then_needs_no_client(hub, tmp_path):
    hub.publish(unpack_checkpoint("granitemoe", tmp_path / "hf"))
    hub.files["pytorch_model.bin"] = b"weights"
    with pytest.raises(InputError, match="IQ2_XS"):
        resolve("owner/repo:IQ2_XS")
    assert not hub.sent
    path = resolve("owner/repo:Q8_0")
    assert ModelFile(path).metadata["general.name"] == "owner/repo" and "pytorch_model.bin" not in hub.sent
    code = (
        "import sys; from pymoe.sources.paths import resolve; "
        "print(resolve('owner/repo:q8_0')); sys.exit('huggingface_hub' in sys.modules)"
    )
    root, offline = Path(__file__).parents[2], os.environ | {"HF_HUB_OFFLINE": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root, env=offline).strip() == str(path)
    hub.broken = "*"
    assert ModelFile(resolve("owner/repo:BF16")).metadata["general.file_type"] == 32
    with pytest.raises(ModelError, match=r"owner/other .* failed: .*403"):
        resolve("owner/other")


def test_a_checkpoint_goes_with_the_last_of_its_conversions(hub, tmp_path):
    hub.publish(unpack_checkpoint("granitemoe", tmp_path / "hf"))
    size = sum(map(len, hub.files.values()))
    output("convert", "owner/repo", "-o", tmp_path / "out.gguf", "-t", 1)
    assert listed() == {"owner/repo:download": size}
    first, second = (resolve(f"owner/repo:{type}").stat().st_size for type in ("Q8_0", "F16"))
    assert listed() == {"owner/repo:Q8_0": first, "owner/repo:F16": second, "owner/repo:download": size}
    output("models", "--remove", "owner/repo:Q8_0")
    assert listed() == {"owner/repo:F16": second + size}
    output("models", "--remove", "owner/repo:F16")
    assert not listed() and not hub.held()


def test_what_another_program_downloaded_stays(hub, tmp_path):
    hub.publish(unpack_checkpoint("granitemoe", tmp_path / "hf"))
    huggingface_hub.hf_hub_download("owner/repo", "model.safetensors")
    resolve("owner/repo")
    output("models", "--remove", "owner/repo")
    assert hub.held() == [hub.files["model.safetensors"]]


def test_a_url_gives_the_very_file_that_it_names(hub):
    names = ["m-Q4_0.gguf", "pruned/m-Q4_0.gguf", "a b/c/m-Q4_0.gguf", "m-imatrix.gguf", "MTP/m+1.gguf"]
    hub.files = {name: name.encode() for name in names}
    for hub.broken in ((), "*"):
        for name in names:
            assert resolve(f"hf.co/owner/repo/blob/main/{quote(name)}").read_text() == name
        assert resolve("hf.co/owner/repo/tree/main/pruned/").read_text() == names[1]
        assert resolve("owner/repo:m-Q4_0").read_text() == names[0]
    hub.broken = ()
    with pytest.raises(ModelError, match=r"no GGUF file at other/m-Q4_0\.gguf"):
        resolve("hf.co/owner/repo/blob/main/other/m-Q4_0.gguf")


def in_shards(folder):
    """The checkpoint with an index, and with names of shards that only the index gives."""
    tensors = read_safetensors(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"layers-{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for file in {*places.values()}:
        write_safetensors(folder / file, {name: each for name, each in tensors.items() if places[name] == file})
    edit_json(folder / "model.safetensors.index.json", weight_map=places, metadata={})
    return folder


@pytest.mark.parametrize(
    ("name", "changes", "mention"),
    [
        ("config.json", {"architectures": ["NoSuchForCausalLM"]}, "NoSuchForCausalLM"),
        ("config.json", {"quantization_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
        ("config.json", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("config.json", {"num_hidden_layers": 9}, "no tensors for layer"),
        ("adapter_config.json", {}, "LoRA adapter"),
        ("tokenizer.json", {"pre_tokenizer": None}, "unknown rule"),
        ("tokenizer.json", None, r"no tokenizer\.json"),
        ("layers-1.safetensors", None, r"lacks layers-1\.safetensors"),
        ("model.safetensors.index.json", "model.layers.0.novel.weight", r"novel\.weight, unknown"),
    ],
)
def test_small_files_refuse_a_checkpoint_before_its_weights(hub, tmp_path, name, changes, mention):
    path = in_shards(unpack_checkpoint("qwen3moe", tmp_path / "hf")) / name
    if isinstance(changes, str):
        changes = {"weight_map": json.loads(path.read_text())["weight_map"] | {changes: "layers-0.safetensors"}}
    path.unlink() if changes is None else edit_json(path, **changes)
    hub.publish(path.parent)
    with pytest.raises(ModelError, match=mention):
        resolve("owner/repo")
    assert not any(name.endswith(".safetensors") for name in hub.sent)


@pytest.mark.parametrize("case", ["deepseek4", "qwen4exp"])
def test_settings_refuse_a_family_that_regroups_its_tensors(hub, tmp_path, case):
    edit_json(unpack_checkpoint(model_path(case).parent, tmp_path / "hf") / "config.json", hidden_act="gelu")
    hub.publish(tmp_path / "hf")
    with pytest.raises(ModelError, match="hidden_act"):
        resolve("owner/repo")
    assert set(hub.sent) == {"config.json"}


def test_a_killed_conversion_leaves_nothing_in_the_way(cache, tmp_path):
    path = resolve(folder := unpack_checkpoint("granitemoe", tmp_path / "hf"))
    (work := path.with_name(".pymoe-work.killed.partial")).mkdir()
    path.rename(work / "file")
    assert resolve(folder) == path and not work.exists()


def test_offload_refuses_before_the_weights_and_fetches_the_shards_of_the_index(hub, tmp_path):
    pytest.importorskip("transformers", reason="transformers is not installed")
    hub.publish(in_shards(unpack_checkpoint("nemotron-puzzle", tmp_path / "lacked")))
    with pytest.raises(ModelError, match="lacks the model type"):
        pymoe.offload.from_pretrained("owner/lacked")
    assert not any(name.endswith(".safetensors") for name in hub.sent)
    hub.publish(in_shards(unpack_checkpoint("qwen3moe", tmp_path / "hf")))
    assert pymoe.offload.from_pretrained("owner/repo", threads=1).config.model_type == "qwen3_moe"


@pytest.fixture
def large(monkeypatch):
    """Small models are treated as large ones are."""
    monkeypatch.setattr("pymoe.sources.hub._SMALL_BYTES", 0)
    monkeypatch.setattr("pymoe.sources.headers._FIRST_BYTES", 1 << 13)


def test_headers_refuse_a_checkpoint_before_its_weights(hub, large, tmp_path):
    edit_json(in_shards(unpack_checkpoint("qwen3moe", tmp_path / "hf")) / "config.json", hidden_size=96)
    hub.publish(tmp_path / "hf")
    with pytest.raises(ModelError, match=r"^owner/repo: the token embedding has shape"):
        resolve("owner/repo")
    assert all(hub.sent[name] < len(hub.files[name]) / 4 for name in hub.files if name.endswith(".safetensors"))


@pytest.mark.parametrize(
    ("keys", "tensors", "mention"),
    [
        ({"general.architecture": "nosuch"}, {}, "'nosuch'"),
        ({"tokenizer.ggml.pre": "novel"}, {}, "'novel'"),
        ({}, {"blk.1.attn_q.weight": None}, r"blk\.1\.attn_q"),
    ],
)
@pytest.mark.parametrize("ranges", [True, False])
def test_headers_refuse_a_gguf_before_its_weights(hub, large, tmp_path, keys, tensors, mention, ranges):
    rewrite(ModelFile(MODEL), tmp_path / "m.gguf", keys, tensors)
    hub.files, hub.ranges = {"m.gguf": (tmp_path / "m.gguf").read_bytes()}, ranges
    with pytest.raises(ModelError, match=f"^owner/repo.*{mention}"):
        resolve("owner/repo")
    assert not hub.held()
    if "tokenizer.ggml.pre" in keys:
        assert resolve("owner/repo", override_kv={"tokenizer.ggml.pre": "qwen2"}).read_bytes() == hub.files["m.gguf"]


def test_the_architecture_that_the_hub_reports_is_refused_at_once(hub):
    hub.files, hub.about = {"m.gguf": b"GGUF"}, {"gguf": {"architecture": "nosuch"}}
    with pytest.raises(ModelError, match="'nosuch'"):
        resolve("owner/repo")
    assert not hub.sent


@pytest.mark.parametrize("case", ALL_CASES)
def test_headers_refuse_nothing_that_runs(hub, large, tmp_path, case):
    hub.files = {"m.gguf": model_path(case).read_bytes()}
    assert Source.parse("owner/gguf").fetch().read_bytes() == hub.files["m.gguf"]
    if model_path(case).with_name("checkpoint.npz").exists():
        hub.publish(in_shards(unpack_checkpoint(model_path(case).parent, tmp_path / "hf")))
        assert {path.name for path in Source.parse("owner/repo").fetch().iterdir()} == hub.files.keys()


def test_shards_resume_after_a_try_without_the_hub(hub, large, tmp_path):
    file = ModelFile(MODEL)
    for number in range(2):  # the writer drops `split.` keys
        keys = (dict(file.metadata.typed) if not number else {}) | {"SPLIT.no": number, "SPLIT.count": 2}
        write_gguf(tmp_path / "shard", keys, dict(list(file.tensors.items())[number::2]))
        hub.files[f"Q4_K_M/m-0000{number + 1}-of-00002.gguf"] = (
            (tmp_path / "shard").read_bytes().replace(b"SPLIT.", b"split.")
        )
    huggingface_hub.hf_hub_download("owner/repo", next(iter(hub.files)))
    for broken in (list(hub.files)[1:], "*"):
        hub.broken = broken
        with pytest.raises(ModelError, match="failed"):
            resolve("owner/repo")
    hub.broken = ()
    assert ModelFile(resolve("owner/repo")).tensors.keys() == file.tensors.keys()


def test_inspect_reads_only_headers(hub):
    paths = {"m-BF16.gguf": model_path("gemma4-moe"), "m-Q8_0.gguf": model_path("gpt-oss")}
    hub.files = {name: path.read_bytes() for name, path in paths.items()}
    facts = json_output("inspect", "owner/repo")
    local = json_output("inspect", paths["m-BF16.gguf"])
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
