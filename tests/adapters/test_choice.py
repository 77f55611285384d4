"""Which adapter a call gets, and the adapters that are refused."""

import pickle

import numpy as np
import pytest
from adapters import random_factors, write_adapter
from command_line import error_line, json_output
from golden_models import model_path
from live_server import COMPLETIONS, serving

import pymoe

MODEL, IDS = model_path("qwen3moe"), list(range(30, 60))


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: write_adapter(folder / f"{name}.gguf", MODEL, random_factors(MODEL, ord(name))) for name in "ab"}


def test_one_adapter_holds_everywhere_and_several_wait_to_be_named(isa, lora):
    one, both = pickle.loads(pickle.dumps(pymoe.load(MODEL, lora=lora["b"]))), pymoe.load(MODEL, lora=lora)
    assert both.adapters == ("a", "b")
    np.testing.assert_array_equal(both.logits(IDS), pymoe.load(MODEL).logits(IDS))
    np.testing.assert_array_equal(one.logits(IDS), both.logits(IDS, lora="b"))
    np.testing.assert_array_equal(one.logits(IDS)[-1], both.session(lora="b").eval(IDS))
    np.testing.assert_equal(one.tap(IDS, "*.out"), both.tap(IDS, "*.out", lora="b"))
    np.testing.assert_equal(one.trace(IDS).weights, both.trace(IDS, lora="b").weights)
    assert one.score(IDS, [[5]]) == both.score(IDS, [[5]], lora="b") != both.score(IDS, [[5]])
    assert one.perplexity("tides " * 40, ctx_size=16) != both.perplexity("tides " * 40, ctx_size=16)
    with pytest.raises(pymoe.InputError, match="expected False or one of a, b"):
        both.generate(IDS, 1, lora="c")


def test_an_adapter_is_part_of_a_prefix_s_key(lora, tmp_path):
    def cached(name, **options):
        with pymoe.load(MODEL, lora=name, cache_dir=tmp_path) as model:
            return model.generate(IDS * 10, 1, **options).usage.cached_tokens > 0

    assert [cached(name) for name in (lora["a"], lora["b"], None, lora["a"])] == [False, False, False, True]
    assert not cached({"a": lora["b"], "b": lora["a"]}, lora="a", cache_salt="other")


def test_a_saved_session_needs_its_adapter(lora, tmp_path):
    session = pymoe.load(MODEL, lora=lora).session(lora="a")
    session.eval(IDS)
    session.save(path := tmp_path / "session")
    wanted = session.eval([7])
    for given in lora, {"renamed": lora["a"]}:
        np.testing.assert_array_equal(pymoe.load(MODEL, lora=given).load_session(path).eval([7]), wanted)
    for given in None, lora["b"]:
        with pytest.raises(pymoe.PymoeError, match="adapter"):
            pymoe.load(MODEL, lora=given).load_session(path)


def test_alpha_scales_an_adapter(tmp_path):
    factors = random_factors(MODEL, rank=4)
    halved = {name: (a, b / 2) for name, (a, b) in factors.items()}
    paths = (
        write_adapter(tmp_path / "a", MODEL, factors),
        write_adapter(tmp_path / "b", MODEL, halved, **{"adapter.lora.alpha": 8.0}),
    )
    np.testing.assert_array_equal(*(pymoe.load(MODEL, lora=path).logits(IDS) for path in paths))


@pytest.mark.parametrize(
    ("name", "shape", "value", "words"),
    [
        ("blk.0.attn_q.weight", (65, 64), 1, "another model"),
        ("blk.9.attn_q.weight", (64, 64), 1, "blk.9.attn_q"),
        ("token_embd.weight", (320, 64), 1, "token_embd"),
        ("blk.0.attn_norm.weight", (1, 64), 1, "attn_norm"),
        ("blk.0.attn_q.weight", (64, 64), np.nan, "NaN"),
    ],
)
def test_what_would_not_be_applied_is_refused_by_name(name, shape, value, words, tmp_path):
    factors = {name: (np.ones((2, shape[1]), np.float32), np.full((shape[0], 2), value, np.float32))}
    with pytest.raises(pymoe.ModelError, match=words):
        pymoe.load(MODEL, lora=write_adapter(tmp_path / "a.gguf", MODEL, factors))


def test_commands(lora):
    line = "run", MODEL, "--raw", "-p", "Hi", "-n", 6, "--temp", 0
    wanted = pymoe.load(MODEL, lora=lora["a"]).generate("Hi", 6, temperature=0).tokens
    assert json_output(*line, "--lora", lora["a"])["tokens"] == wanted != json_output(*line)["tokens"]
    assert "expected one" in error_line(*line, "--lora", lora["a"], "--lora", lora["b"])
    assert "no such adapter" in error_line(*line, "--lora", "missing.gguf")
    assert "qwen3moe" in error_line("run", model_path("olmoe"), "-p", "Hi", "--lora", lora["a"])


def test_each_request_picks_its_own(lora):
    with serving(model=pymoe.load(MODEL, threads=1, lora=lora)) as server:

        def post(**fields):
            return server.http.post(COMPLETIONS, json={"prompt": IDS, "max_tokens": 6, "temperature": 0} | fields)

        assert [each["id"] for each in server.http.get("/v1/models").json()["data"]] == ["small", "a", "b"]
        numbered = [{"id": 0, "scale": 0}, {"id": 1, "scale": 1.0}]
        for name, fields in (
            ("a", {"lora": "a"}),
            ("b", {"model": "b"}),
            ("b", {"lora": numbered}),
            (None, {"model": "x"}),
        ):
            wanted = server.model.generate(IDS, 6, temperature=0, lora=name).text
            assert post(**fields).json()["choices"][0]["text"] == wanted
        assert post(lora="c").status_code == post(lora=[{"id": 0, "scale": 0.5}]).status_code == 400
