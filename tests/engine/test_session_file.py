import hashlib

import numpy as np
import pytest
from golden_models import CASES, SPARSE, model_path

import pymoe
from pymoe.engine.session_file import MAGIC

IDS = np.random.default_rng(0).integers(10, 320, 540).tolist()


def load(case, **options):
    return pymoe.load(model_path(case), threads=1, **options)


def saved(model, path, ids=IDS[:5], **options):
    session = model.session(**options)
    if ids:
        session.eval(ids)
    session.save(path)
    return session


@pytest.mark.parametrize("case", CASES + SPARSE)
def test_a_restored_session_goes_on_with_the_same_bits(case, tmp_path):
    model = load(case)
    for length in (0, 3, 256, 277):
        session = saved(model, tmp_path / "s", IDS[:length])
        restored = load(case).load_session(tmp_path / "s")
        assert restored.tokens == IDS[:length]
        assert np.array_equal(restored.eval(IDS[500:]), session.eval(IDS[500:]))


@pytest.mark.parametrize("cache", ["i16", "f16", "q8_0"])
@pytest.mark.parametrize("case", ["gemma4-moe", "deepseek3", "nemotron-puzzle"])
def test_a_file_holds_nothing_of_other_sequences(case, cache, tmp_path):
    clean, used = (load(case, cache_type_k=cache, cache_type_v=cache) for _ in range(2))
    used.logits(IDS[28:])  # its pages go back to the pool
    saved(clean, tmp_path / "clean", IDS[:21])
    session = saved(used, tmp_path / "used", IDS[:21])
    assert (tmp_path / "used").read_bytes() == (tmp_path / "clean").read_bytes()
    assert np.array_equal(clean.load_session(tmp_path / "used").eval([9]), session.eval([9]))


def test_the_schedule_comes_back(tmp_path):
    model = load("qwen3moe")
    schedule = model.make_schedule(1, rescale=True, floor=0.1, ban={0: [2]})
    session = saved(model, tmp_path / "s", expert_layers=schedule)
    restored = load("qwen3moe", expert_layers=2).load_session(tmp_path / "s")
    assert restored.schedule == schedule
    assert np.array_equal(restored.eval([9]), session.eval([9]))


@pytest.mark.parametrize(
    ("case", "options", "reason"),
    [
        ("olmoe", {}, "architecture"),
        ("llama", {}, "architecture"),
        ("qwen3moe", {"cache_type_v": "f16"}, "cache type"),
        ("qwen3moe", {"override_kv": {"qwen3moe.rope.freq_base": 123.0}}, "rope.freq_base"),
    ],
)
def test_another_model_is_refused(case, options, reason, tmp_path):
    saved(load("qwen3moe"), tmp_path / "s")
    with pytest.raises(pymoe.InputError, match=f"another model.*{reason}"):
        load(case, **options).load_session(tmp_path / "s")


def test_other_weights_of_the_same_shapes_are_refused(tmp_path):
    model = load("qwen3moe")
    saved(model, tmp_path / "s")
    data, weights = model.path.read_bytes(), model._engine().file.tensors["blk.0.attn_k.weight"].data.tobytes()
    (tmp_path / "tuned.gguf").write_bytes(data.replace(weights, bytes(len(weights))))
    with pytest.raises(pymoe.InputError, match="fingerprint"):
        pymoe.load(tmp_path / "tuned.gguf").load_session(tmp_path / "s")


def test_damage_is_refused(tmp_path):
    model, path = load("qwen35moe"), tmp_path / "s"
    saved(model, path)
    data = path.read_bytes()
    places = [*range(0, 90, 3), *range(90, len(data), len(data) // 40), len(data) - 1]
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in places]
    for damaged in [*flipped, *(data[:at] for at in places), data + b"\0"]:
        path.write_bytes(damaged)
        with pytest.raises(pymoe.InputError):
            model.load_session(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (MAGIC + b"\2", MAGIC + b"\3", "version 3; this pymoe reads versions 1 to 2"),
        (b'"start": 0', b'"start": 1', "header"),
        (b'"schedule": 0', b'"schedule": 7', "header"),
        (b'"blk.0.out": [64]', b'"blk.0.out": [-1]', "ends too soon"),
        (b'"blk.0.out"', b'"blk.7.out"', "no value is named"),
        (b'"length": 5', b'"length": 9', "ends too soon|not in the vocabulary"),
        (b'"length": 5', b'"length":-5', "header"),
        (np.int32(IDS[:5]).tobytes(), np.int32([1, 2, 3, 4, 320]).tobytes(), "not in the vocabulary"),
        (b'"expert_layers": [1, ', b'"expert_layers": [99,', "cannot run 99"),
    ],
)
def test_a_good_checksum_does_not_excuse_bad_content(old, new, message, tmp_path):
    model, path = load("qwen3moe"), tmp_path / "s"
    (session := model.session(1)).eval(IDS[:5], add={"blk.0.out": np.ones(64)})
    session.save(path)
    content = path.read_bytes()[:-32].replace(old, new)
    path.write_bytes(content + hashlib.sha256(content).digest())
    with pytest.raises(pymoe.InputError, match=message):
        model.load_session(path)


def test_a_missing_file_and_a_small_context(tmp_path):
    model = load("qwen3moe")
    with pytest.raises(pymoe.InputError, match="no session file"):
        model.load_session(tmp_path)
    saved(model, tmp_path / "s")
    with pytest.raises(pymoe.ContextError, match="5 tokens"):
        model.load_session(tmp_path / "s", ctx_size=4)
