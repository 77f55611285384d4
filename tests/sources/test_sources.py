"""Files, folders and Ollama's names all resolve to a GGUF file."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from golden_checkpoints import GOLDEN, edit_json, unpack_checkpoint

import pymoe
from pymoe.convert import conversion
from pymoe.errors import InputError, ModelError, PymoeError
from pymoe.files.model_file import ModelFile
from pymoe.sources.names import choose_gguf
from pymoe.sources.paths import resolve


def test_a_file_is_itself_and_so_is_the_only_one_in_a_folder():
    path = GOLDEN / "llama" / "model.gguf"
    assert resolve(path) == resolve(str(path)) == resolve(path.parent) == path


def test_a_folder_is_converted_once_until_it_changes(tmp_path, cache):
    folder = unpack_checkpoint("llama", tmp_path / "model")
    first, other_type = resolve(folder), resolve(f"{folder}:f16")
    written = first.stat().st_mtime_ns
    assert resolve(folder).stat().st_mtime_ns == written
    assert [ModelFile(path).metadata["general.file_type"] for path in (first, other_type)] == [15, 1]
    edit_json(folder / "config.json", max_position_embeddings=77)
    second = resolve(folder)
    assert ModelFile(second).metadata["llama.context_length"] == 77
    assert set(cache.rglob("*.gguf")) == {second, other_type}


def test_callers_at_once_share_one_conversion(tmp_path, monkeypatch):
    folder, calls, convert = unpack_checkpoint("llama", tmp_path / "model"), [], conversion.convert
    monkeypatch.setattr(conversion, "convert", lambda *args, **options: calls.append(convert(*args, **options)))
    with ThreadPoolExecutor(3) as callers:
        assert len(set(callers.map(resolve, [folder] * 3))) == 1
    assert len(calls) == 1


def test_types_are_whole_words():
    names = ["m-BF16.gguf", "m.f16.gguf", "mmproj-F16.gguf", "m-Q6_K_L.gguf", "m-UD-Q6_K.gguf", "m-Q6_K.gguf"]
    assert [choose_gguf("here", names, type) for type in ("F16", "Q6_K")] == [["m.f16.gguf"], ["m-Q6_K.gguf"]]


@pytest.mark.parametrize(
    ("names", "type", "model", "head"),
    [
        ("m-IQ2XXS-OutQ8 m-IQ2XXS-OutQ8-imatrix m-MTP-Q4K-Q8_0-F32", None, "m-IQ2XXS-OutQ8", "m-MTP-Q4K-Q8_0-F32"),
        ("m-Q4_K_M-imatrix m-Q8_0.imatrix imatrix-Q4_0 m-mmproj-Q8_0", None, "m-Q4_K_M-imatrix", "m-Q4_K_M-imatrix"),
        ("m-MTP-Q8_0 m-MTP-Q4_K_M", None, "m-MTP-Q4_K_M", "m-MTP-Q4_K_M"),
        ("m-BF16 m-DFlash-Q8_0 m-lora-Q8_0 m-draft-Q8_0", None, "m-BF16", "m-draft-Q8_0"),
        ("m-Q8_0 m-MTP-Q8_0", "M-MTP-Q8_0", "m-MTP-Q8_0", "m-MTP-Q8_0"),
    ],
)
def test_accessories_are_not_taken_for_the_model(names, type, model, head):
    files = [f"{name}.gguf" for name in names.split()]
    assert [choose_gguf("here", files, type, heads) for heads in (False, True)] == [[f"{model}.gguf"], [f"{head}.gguf"]]


def test_a_folder_with_an_adapter_is_refused_even_once_converted(tmp_path):
    folder = unpack_checkpoint("llama", tmp_path / "model")
    resolve(folder)
    for place in (folder, tmp_path / "alone"):
        place.mkdir(exist_ok=True)
        (place / "adapter_model.bin").touch()
        with pytest.raises(ModelError, match="LoRA adapter"):
            resolve(place)


@pytest.fixture
def pull(tmp_path, monkeypatch):
    """Puts a manifest with those kinds of layers into an Ollama store, whose one blob it returns."""
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    (store / "blobs").mkdir(parents=True)
    (blob := store / "blobs" / f"sha256-{'a' * 64}").write_bytes((GOLDEN / "llama/model.gguf").read_bytes())

    def pull(place, *kinds, digest=f"sha256:{'a' * 64}"):
        (manifest := store / "manifests" / place).parent.mkdir(parents=True, exist_ok=True)
        layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest} for kind in kinds]
        manifest.write_text(json.dumps({"layers": layers}))
        return blob

    return pull


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("qwen3.5", "registry.ollama.ai/library/qwen3.5/latest"),
        ("Qwen3:30b-q4_k_m", "registry.ollama.ai/library/qwen3/30b-q4_K_M"),
        ("someone/tuned:v2", "registry.ollama.ai/someone/tuned/v2"),
        ("hf.co/owner/repo:Q8_0", "hf.co/owner/repo/Q8_0"),
    ],
)
def test_ollama_s_names_open_its_blobs(pull, name, place, tmp_path):
    blob = pull(place, "template", "model", "params")
    before = sorted(tmp_path.rglob("*"))
    assert resolve(f"ollama:{name}") == blob and pymoe.load(f"ollama:{name}", threads=1).logits([1]).any()
    assert sorted(tmp_path.rglob("*")) == before


def test_what_ollama_lacks_or_adds_is_named(pull):
    place = "registry.ollama.ai/library/m/latest"
    with pytest.raises(ModelError, match="no Ollama store"):
        resolve("ollama:m")
    for kinds, digest, mention in [
        (["model", "adapter"], "", "LoRA adapter"),
        (["tensor"], "", "as safetensors"),
        ([], "", "0 GGUF files"),
        (["model"], "sha256:../../m", "damaged"),
        (["model"], f"sha256:{'b' * 64}", "ollama pull m:latest"),
    ]:
        pull(place, *kinds, digest=digest)
        with pytest.raises(ModelError, match=mention):
            resolve("ollama:m")
    blob = pull(place, "model", "system")
    with pytest.warns(match="system prompt"):
        assert resolve("ollama:m") == blob
    for name in ("m:8b", "", "../library/m"):
        with pytest.raises(ModelError, match=r"has not pulled .* it has m:latest"):
            resolve(f"ollama:{name}")


def test_errors(tmp_path):
    for missing in ("models/absent.gguf", "absent", "../a/b", Path("owner/repo")):
        with pytest.raises(ModelError, match="no such file"):
            resolve(missing)
    with pytest.raises(ModelError, match="neither"):
        resolve(tmp_path)
    with pytest.raises(InputError, match="IQ2_XS"):
        resolve(f"{unpack_checkpoint('llama', tmp_path / 'model')}:IQ2_XS")


def test_a_cache_that_cannot_be_written_says_how_to_move_it(tmp_path, cache):
    cache.touch()
    with pytest.raises(PymoeError, match="PYMOE_CACHE"):
        resolve(unpack_checkpoint("llama", tmp_path / "model"))
