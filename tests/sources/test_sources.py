"""Files, folders and Hub ids all resolve to a GGUF file. The Hub is a folder here."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from golden_checkpoints import GOLDEN, edit_json, unpack_checkpoint

from pymoe.convert import conversion
from pymoe.errors import InputError, ModelError, PymoeError
from pymoe.files.model_file import ModelFile
from pymoe.sources.names import choose_gguf
from pymoe.sources.paths import resolve


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PYMOE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """One repository, whatever its name."""
    hub = SimpleNamespace(folder=tmp_path / "repository", downloads=[], online=True)
    hub.folder.mkdir()

    def model_info(repository):
        if not hub.online:
            raise ConnectionError("no route\nto the host")
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=path.name) for path in hub.folder.iterdir()])

    def download(repository, name):
        hub.downloads.append(name)
        return str(hub.folder / name)

    def snapshot(repository, local_files_only):
        if not hub.downloads:
            raise FileNotFoundError(repository)
        return str(hub.folder)

    for name, fake in {"model_info": model_info, "hf_hub_download": download, "snapshot_download": snapshot}.items():
        monkeypatch.setattr(huggingface_hub, name, fake)
    return hub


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


def test_a_hub_checkpoint_is_converted_and_then_needs_no_client(hub):
    unpack_checkpoint("granitemoe", hub.folder)
    (hub.folder / "pytorch_model.bin").touch()
    with pytest.raises(InputError, match="IQ2_XS"):
        resolve("owner/repo:IQ2_XS")
    assert not hub.downloads
    path = resolve("owner/repo:Q8_0")
    assert ModelFile(path).metadata["general.name"] == "owner/repo"
    assert "pytorch_model.bin" not in hub.downloads
    code = (
        "import sys; from pymoe.sources.paths import resolve; "
        "print(resolve('owner/repo:q8_0')); sys.exit('huggingface_hub' in sys.modules)"
    )
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root).strip() == str(path)
    hub.online = False
    assert ModelFile(resolve("owner/repo:BF16")).metadata["general.file_type"] == 32


def test_a_repository_of_gguf_files_gives_the_one_of_that_type(hub):
    shards = ["m-Q4_K_M-00001-of-00002.gguf", "m-Q4_K_M-00002-of-00002.gguf"]
    for name in [*shards, "m-Q8_0.gguf", "config.json"]:
        (hub.folder / name).touch()
    assert resolve("owner/repo") == resolve("owner/repo") == hub.folder / shards[0]
    assert hub.downloads == shards
    with pytest.raises(ModelError, match=r"no GGUF file of type IQ2_XS.*m-Q8_0"):
        resolve("owner/repo:IQ2_XS")


def test_types_are_whole_words():
    names = ["m-BF16.gguf", "m.f16.gguf", "mmproj-F16.gguf", "m-Q6_K_L.gguf", "m-UD-Q6_K.gguf", "m-Q6_K.gguf"]
    assert [choose_gguf("here", names, type) for type in ("F16", "Q6_K")] == [["m.f16.gguf"], ["m-Q6_K.gguf"]]


def test_errors(hub, tmp_path, cache):
    hub.online = False
    with pytest.raises(ModelError, match=r"owner/repo .* failed: no route$"):
        resolve("owner/repo")
    for missing in ("models/absent.gguf", "absent", "../a/b", Path("owner/repo")):
        with pytest.raises(ModelError, match="no such file"):
            resolve(missing)
    with pytest.raises(ModelError, match="neither"):
        resolve(hub.folder)
    with pytest.raises(InputError, match="IQ2_XS"):
        resolve(f"{unpack_checkpoint('llama', tmp_path / 'model')}:IQ2_XS")


def test_a_cache_that_cannot_be_written_says_how_to_move_it(tmp_path, cache):
    cache.touch()
    with pytest.raises(PymoeError, match="PYMOE_CACHE"):
        resolve(unpack_checkpoint("llama", tmp_path / "model"))
