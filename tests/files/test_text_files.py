"""Text as people save it, and sizes as they write them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pymoe.errors import InputError
from pymoe.files.sizes import format_size, parse_size
from pymoe.files.text import decode_text, read_json, read_text, text_lines

TEXT = "naïve 模型 🙂, and more words\nin a second line\n"
QUICK = settings(max_examples=50, derandomize=True, deadline=None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_marks_and_line_ends(encoding, newline, tmp_path):
    (tmp_path / "t").write_bytes(content := f"\ufeff{TEXT}".replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "t") == TEXT
    assert list(text_lines((bytes([byte]) for byte in content), "t")) == TEXT.splitlines()


@QUICK
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_without_a_mark_it_is_utf8(text):
    assert decode_text(text.encode(), "t") == text


@pytest.mark.parametrize(
    "content",
    [
        "naïve".encode("cp1252"),
        "é".encode()[:1],
        "plain".encode("utf-16-le"),
        "привет мир".encode("utf-16-be"),
        "plain".encode("utf-32"),
        "plain".encode("utf-16")[:-1],
    ],
)
def test_an_encoding_is_never_guessed(content):
    for read in (decode_text, lambda content, name: list(text_lines([content], name))):
        with pytest.raises(InputError, match=r"notes\.txt .* save it as UTF-8"):
            read(content, "notes.txt")


def test_errors_name_the_file_and_the_line(tmp_path):
    with pytest.raises(InputError, match="absent: No such file"):
        read_text(tmp_path / "absent")
    with pytest.raises(InputError, match="UTF-8 in line 4"):
        list(text_lines([b"one\ntwo\n", b"three\ncaf\xe9\n"], "t"))
    (tmp_path / "t.json").write_text('{\n"a": 1,\n}')
    with pytest.raises(InputError, match=r"t\.json is not valid JSON: .* line [23]"):
        read_json(tmp_path / "t.json")


@pytest.mark.parametrize(
    ("text", "size"),
    [(7, 7), ("7", 7), ("4G", 4 * 10**9), (" 4 gb ", 4 * 10**9), ("4GiB", 4 << 30), (".5Ki", 512), ("4.1M", 4_100_000)],
)
def test_sizes(text, size):
    assert parse_size(text, "it") == size


def test_only_a_bare_number_counts_units():
    assert [parse_size(text, "it", 0, unit=1024) for text in (0, "2", "2K", "2B")] == [0, 2048, 2000, 2]


@pytest.mark.parametrize("text", ["", "0", "-1G", "1,5G", "4i", "4X", "1e9", "４G", True, 1.5, None])
def test_what_is_no_size(text):
    with pytest.raises(InputError, match=r"the limit is .*; expected a size"):
        parse_size(text, "the limit")


@QUICK
@given(st.integers(1, 1 << 60))
def test_a_printed_size_is_enough_and_little_more(size):
    assert size <= parse_size(format_size(size), "it") <= 1.1 * size
