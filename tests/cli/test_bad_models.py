"""Every command meets a bad model or schedule with one line, and writes nothing."""

import pytest
from command_line import error_line
from golden_models import model_path

from pymoe.files.model_file import ModelFile
from pymoe.files.writer import rewrite

MODEL = model_path("granitemoe")


@pytest.fixture(params=["run", "bench", "perplexity", "inspect", "schedule"])
def failure(request, tmp_path):
    def line(model, spec="3"):
        text = ["-p", "some text"] * (request.param in ("run", "perplexity"))
        flags = [spec, "-o", tmp_path / "out.gguf"] if request.param == "schedule" else ["-lec", spec, *text]
        found = error_line(request.param, model, *flags)
        assert not list(tmp_path.glob("*out*"))
        return found

    return line


def test_a_missing_file(failure, tmp_path):
    assert "absent.gguf: no such file" in failure(tmp_path / "absent.gguf")


@pytest.mark.parametrize("length", [10, 2000, -1000])
def test_a_file_that_was_cut_off(failure, tmp_path, length):
    (path := tmp_path / "short.gguf").write_bytes(MODEL.read_bytes()[:length])
    assert "short.gguf" in (line := failure(path)) and "cut off" in line


def test_an_unknown_architecture(failure, tmp_path):
    rewrite(ModelFile(MODEL), path := tmp_path / "other.gguf", {"general.architecture": "novel"})
    assert "the architecture 'novel' is not supported" in failure(path)


def test_a_bad_schedule(failure):
    assert "names layer 9, but the model's layers are 0 to 3" in failure(MODEL, "2-9:1")
