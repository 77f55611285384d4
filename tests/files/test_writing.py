"""Files are written whole, and copies keep everything that was not changed."""

import errno
import os
import shutil

import gguf
import numpy as np
import pytest
from golden_checkpoints import GOLDEN

from pymoe.errors import InputError, PymoeError
from pymoe.files.atomic import working_folder, write_whole
from pymoe.files.formats import format_named
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import PendingTensor, rewrite, write_gguf

GRANITE = GOLDEN / "granitemoe" / "model.gguf"
F32 = format_named("F32")


def test_an_unchanged_copy_has_the_same_bytes(tmp_path):
    rewrite(ModelFile(GRANITE), tmp_path / "copy.gguf")
    assert (tmp_path / "copy.gguf").read_bytes() == GRANITE.read_bytes()


def test_a_model_may_replace_itself_and_only_weights_change_its_fingerprint(tmp_path):
    path = shutil.copy(GRANITE, tmp_path)
    before = ModelFile(path)
    rewrite(before, path, {"granitemoe.expert_used_count": [1, 2, 3, 4], "general.name": None})
    after = ModelFile(path)
    assert after.metadata["granitemoe.expert_used_count"].tolist() == [1, 2, 3, 4]
    assert "general.name" not in after.metadata
    assert after.fingerprint == before.fingerprint == ModelFile(GRANITE).fingerprint
    rewrite(after, path, tensors={"output_norm.weight": PendingTensor(F32, (64,), lambda: [np.ones(64, "<f4")])})
    assert ModelFile(path).fingerprint != before.fingerprint
    rewrite(after, path, tensors={"output_norm.weight": None})
    assert after.tensors.keys() - ModelFile(path).tensors.keys() == {"output_norm.weight"}


def test_python_values_get_the_types_that_llama_cpp_expects(tmp_path):
    values = {
        "UINT32": 3, "INT32": -3, "INT64": 2**40, "FLOAT32": 0.5, "BOOL": True, "STRING": "é", "UINT16": np.uint16(3),
        "ARRAY INT32": [1, 2], "ARRAY BOOL": [True], "ARRAY FLOAT32": [0.5], "ARRAY STRING": ["a", ""],
    }  # fmt: skip
    write_gguf(tmp_path / "m.gguf", values | {"split.count": 2, "general.alignment": 8}, {})
    fields = [field for name, field in gguf.GGUFReader(tmp_path / "m.gguf").fields.items() if "GGUF." not in name]
    assert {field.name: field.contents() for field in fields} == values
    assert [" ".join(type.name for type in field.types) for field in fields] == list(values)
    for bad in ({}, ["a", 1], 2**70):
        with pytest.raises(InputError, match="cannot hold"):
            write_gguf(tmp_path / "m.gguf", {"key": bad}, {})


def test_a_tensor_of_the_wrong_size_is_caught(tmp_path):
    with pytest.raises(PymoeError, match="came to 12 bytes"):
        write_gguf(tmp_path / "m.gguf", {}, {"t": PendingTensor(F32, (4,), lambda: [np.ones(3, "<f4")])})


@pytest.mark.parametrize(
    ("cause", "seen"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), PymoeError)]
)
def test_a_failure_leaves_the_old_file_and_nothing_else(cause, seen, tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(seen), write_whole(path) as file:
        file.write(b"new")
        raise cause
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_permissions_long_names_pipes_and_folders(tmp_path):
    path = tmp_path / ("模" * 85)
    path.touch(0o600)
    with write_whole(path) as file:
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)

    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    with write_whole(tmp_path / "pipe") as file:
        file.write(b"through")
    assert os.read(reader, 99) == b"through"
    os.close(reader)

    with pytest.raises(PymoeError, match="directory"), write_whole(tmp_path):
        pytest.fail("the work must not start")


def test_the_working_folder_of_a_killed_run_is_swept_and_a_live_one_is_not(tmp_path):
    (stale := tmp_path / ".pymoe-work.0123456789ab.partial").mkdir()
    (stale / "fine.gguf").touch()
    with working_folder(tmp_path / "a.gguf") as first:
        (first / "fine.gguf").touch()
        with working_folder(tmp_path / "b.gguf") as second:
            assert set(tmp_path.iterdir()) == {first, second}
    assert not any(tmp_path.iterdir())


def test_a_full_disk_among_the_working_files_is_named(tmp_path):
    with pytest.raises(PymoeError, match=r"working files beside .*a\.gguf: full"), working_folder(tmp_path / "a.gguf"):
        raise OSError(errno.ENOSPC, "full")
