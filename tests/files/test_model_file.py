"""The GGUF reader on unusual, damaged and split files."""

import gc
import gzip
import struct
import weakref

import gguf
import numpy as np
import pytest
from golden_checkpoints import GOLDEN
from hypothesis import given, settings
from hypothesis import strategies as st

from pymoe.errors import ModelError
from pymoe.files.formats import FORMATS
from pymoe.files.header import parse_header
from pymoe.files.model_file import ModelFile

U16, U32, STRING, ARRAY = 2, 4, 8, 9


def string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def key(name, kind, value):
    return string(name) + struct.pack("<I", kind) + value


def tensor(name, sizes=(8,), type=0, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, type, offset)


def file(keys=(), tensors=(), data=bytes(range(128)), version=3, alignment=32):
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join([*keys, *tensors])
    return header + bytes(-len(header) % alignment) + data


def shard(number, tensors, count=2, total=2, keys=()):
    split = {"no": number, "count": count, "tensors.count": total}
    return file([*keys, *(key(f"split.{name}", U16, struct.pack("<H", n)) for name, n in split.items())], tensors)


def opened(folder, content, name="m.gguf"):
    (folder / name).write_bytes(content)
    return ModelFile(folder / name)


def test_agrees_with_the_gguf_package():
    path = GOLDEN / "gemma4-moe" / "model.gguf"
    ours, theirs = ModelFile(path), gguf.GGUFReader(path)
    fields = {name: field.contents() for name, field in theirs.fields.items() if not name.startswith("GGUF.")}
    assert {name: np.asarray(value).tolist() for name, value in ours.metadata.items()} == fields
    assert list(ours.tensors) == [each.name for each in theirs.tensors]
    for expected in theirs.tensors:
        found = ours.tensors[expected.name]
        assert (found.format.id, found.offset) == (expected.tensor_type, expected.data_offset)
        assert found.shape == tuple(expected.shape[::-1])
        assert found.data.tobytes() == expected.data.tobytes()
        assert not found.data.flags.writeable
    tokens = ours.metadata["tokenizer.ggml.tokens"]
    assert [tokens[-1], *tokens[3:5]] == [fields["tokenizer.ggml.tokens"][index] for index in (-1, 3, 4)]


def test_block_sizes_agree_with_the_gguf_package():
    for type, sizes in gguf.GGML_QUANT_SIZES.items():
        if type.name != "Q8_1" and type in FORMATS:  # the package has an outdated size for that one
            assert (FORMATS[type].name, FORMATS[type].block, FORMATS[type].block_bytes) == (type.name, *sizes)


def test_unusual_but_valid(tmp_path):
    keys = [
        key("general.alignment", U32, struct.pack("<I", 8)),
        key("empty", ARRAY, struct.pack("<IQ", STRING, 0)),
        key("nested", ARRAY, struct.pack("<IQ", ARRAY, 1) + struct.pack("<IQH", U16, 1, 7)),
    ]
    tensors = [tensor("late", (1,), offset=8), tensor("scalar", ())]
    model = opened(tmp_path, file(keys, tensors, bytes(range(12)), version=2, alignment=8))
    assert (list(model.metadata["empty"]), model.metadata["nested"][0].tolist()) == ([], [7])
    assert {name: t.data.tolist() for name, t in model.tensors.items()} == {
        "late": [8, 9, 10, 11],
        "scalar": [0, 1, 2, 3],
    }
    assert opened(tmp_path, file(keys, data=b"", alignment=1), "vocabulary").tensors == {}


DAMAGED = {
    "empty": b"",
    "HTML": b"\n<!DOCTYPE html><html>",
    "JSON": b'{"error": "not found"}',
    "LFS": b"version https://git-lfs.github.com/spec/v1",
    "safetensors": struct.pack("<Q", 123) + b'{"a": 1}',
    "gzip": gzip.compress(file()),
    "zeros": bytes(100),
    "version 1": file(version=1),
    "big-endian": file(version=3 << 24),
    "tensor count is 1,099": b"GGUF" + struct.pack("<IQQ", 3, 1 << 40, 0),
    "past the limit of 1,024": file([key("k" * 2000, U16, b"00")]),
    "key a appears twice": file([key("a", U16, b"00")] * 2),
    "value type 13": file([key("a", 13, b"00")]),
    "end inside words": file([key("words", ARRAY, struct.pack("<IQQQ", STRING, 2, 2**64 - 1, 0))]),
    "nests": file([key("a", ARRAY, struct.pack("<IQ", ARRAY, 1) * 9)]),
    "alignment is 24": file([key("general.alignment", U32, struct.pack("<I", 24))]),
    "vision": file([key("general.architecture", STRING, string("clip"))]),
    "LoRA": file([key("general.type", STRING, string("adapter"))]),
    "5 dimensions": file(tensors=[tensor("t", (1,) * 5)]),
    "t has shape": file(tensors=[tensor("t", (8, 0))]),
    "t has the unknown tensor type 31": file(tensors=[tensor("t", type=31)]),
    "multiple of 256": file(tensors=[tensor("t", (64,), type=12)]),
    "offset 4": file(tensors=[tensor("t", offset=4)]),
    "overlaps": file(tensors=[tensor("t", (9,)), tensor("u", offset=32)]),
    "tensor t appears twice": file(tensors=[tensor("t"), tensor("t", offset=32)]),
    "cut off: it has 192 bytes, but t ends at 196": file(tensors=[tensor("t", (33,))]),
    "cut off": file(tensors=[tensor("t", (2**30,) * 4)]),
    "joined with cat": shard(0, []),
}


@pytest.mark.parametrize("mention", DAMAGED)
def test_damage_is_named(mention, tmp_path):
    with pytest.raises(ModelError) as caught:
        opened(tmp_path, DAMAGED[mention])
    assert mention in str(caught.value).replace(str(tmp_path), "")
    assert "m.gguf" in str(caught.value)


def test_what_is_not_a_file(tmp_path):
    for path, mention in {tmp_path: "a folder", tmp_path / "absent": "No such file", "a\0b": "null"}.items():
        with pytest.raises(ModelError, match=mention):
            ModelFile(path)


WHOLE = file(
    [key("words", ARRAY, struct.pack("<IQ", STRING, 2) + string("a") + string("bc")), key("n", U32, bytes(4))],
    [tensor("t", (4, 2)), tensor("u", (32,), type=8, offset=32)],
)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.dictionaries(st.integers(4, 170), st.integers(0, 255), max_size=3), st.integers(0, 2 * len(WHOLE)))
def test_any_damage_is_refused_or_harmless(changes, length):
    content = bytes(changes.get(place, byte) for place, byte in enumerate(WHOLE))[:length]
    try:
        _, entries = parse_header(content)
    except ModelError as error:
        assert str(error).isprintable()
    else:
        assert all(entry.nbytes > 0 and entry.offset + entry.nbytes <= len(content) for entry in entries)


def test_any_shard_opens_the_set_even_through_links(tmp_path):
    paths = [tmp_path / f"m [模型]-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    contents = [shard(0, [], 3, keys=[key("n", U16, b"\7\0")]), shard(1, [tensor("t")], 3), shard(2, [tensor("u")], 3)]
    for number, (path, content) in enumerate(zip(paths, contents, strict=True)):
        (tmp_path / f"blob{number}").write_bytes(content)
        path.symlink_to(f"blob{number}")
    model = ModelFile(paths[2])
    assert (model.path, model.paths, model.metadata["n"]) == (paths[0], paths, 7)
    assert [each.path for each in model.tensors.values()] == paths[1:]

    for content, mention in {contents[2]: "is shard 3 of 3; expected 2", shard(1, [], 3): "hold 1 tensors"}.items():
        paths[1].write_bytes(content)
        with pytest.raises(ModelError, match=mention):
            ModelFile(paths[0])
    paths[1].unlink()
    with pytest.raises(ModelError, match="shard 2 of 3 is missing"):
        ModelFile(paths[0])


def test_a_map_lives_exactly_as_long_as_its_views(tmp_path):
    with opened(tmp_path, WHOLE) as model:
        view = model.tensors["t"].data
    whole = weakref.ref(view.base)
    assert view.tobytes() == bytes(range(32))
    del view
    gc.collect()
    assert whole() is None
    assert list(model.metadata["words"]) == ["a", "bc"]
