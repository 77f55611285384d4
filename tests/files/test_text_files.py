"""Text as people save it."""

import pytest

from pymoe.errors import InputError
from pymoe.files.text import decode_text, read_text

TEXT = "naïve 模型 🙂, and more words\nin a second line\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_marks_and_line_ends(encoding, newline, tmp_path):
    (tmp_path / "t").write_bytes(f"\ufeff{TEXT}".replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "t") == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", [TEXT, "", "4"])
def test_without_a_mark(encoding, text):
    assert decode_text(text.encode(encoding), "t") == text


@pytest.mark.parametrize(
    "content", ["naïve".encode("cp1252"), "模型".encode("utf-16-le"), "привет мир".encode("utf-16-le"), bytes(64)]
)
def test_an_encoding_is_never_guessed(content):
    with pytest.raises(InputError, match=r"notes\.txt .* save it as UTF-8"):
        decode_text(content, "notes.txt")


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_text(tmp_path / "absent")
