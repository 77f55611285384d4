"""Traces, their files, and the command that writes them."""

import json
import re

import numpy as np
import pytest
from golden_models import MOE_CASES, expected, model_path
from hypothesis import given, settings
from hypothesis import strategies as st

import pymoe
from pymoe.cli.main import main

ARRAYS = ("experts", "weights", "scores", "router_logits")
IDS = expected("qwen3moe")["tokens"].tolist()


@pytest.fixture(scope="module")
def model():
    return pymoe.load(model_path("qwen3moe"), threads=1)


def assert_same_routing(found, wanted):
    assert (found.tokens, found.pieces, list(found.experts)) == (wanted.tokens, wanted.pieces, list(wanted.experts))
    for name in ARRAYS:
        for layer, array in getattr(wanted, name).items():
            np.testing.assert_array_equal(getattr(found, name)[layer], array, strict=True)


def made_up(picks, experts):
    picks = np.array(picks, np.int32)
    weights, logits = np.ones(picks.shape, np.float32), np.zeros((len(picks), experts), np.float32)
    tokens = [0] * len(picks)
    return pymoe.Trace("m", tokens, ["a"] * len(picks), 1, {3: picks}, {3: weights}, {3: weights}, {3: logits})


@pytest.mark.parametrize("case", MOE_CASES)
def test_traces_hold_the_reference_s_experts_heaviest_first(case):
    model = pymoe.load(model_path(case), threads=1)
    trace = model.trace(expected(case)["tokens"])
    assert list(trace.experts) == [layer for layer, count in enumerate(model.schedule) if count]
    for (layer, found), wanted in zip(trace.experts.items(), expected(case)["experts"], strict=True):
        assert np.array_equal(np.sort(found), wanted[wanted >= 0].reshape(48, -1))
        weights, scores = trace.weights[layer], trace.scores[layer]
        assert np.all(np.diff(weights) <= 0)
        # The weights come from C and the scores from NumPy.
        router = model._engine().graph.mixtures[layer].route.options
        total = scores.sum(axis=1, keepdims=True) if router["renormalize"] else 1
        np.testing.assert_allclose(weights, scores / total * router["scale"], rtol=1e-5)


def test_llama4_runs_one_expert_per_token():
    trace = pymoe.load(model_path("llama4")).trace([5, 6, 7])
    assert {array.shape for array in (*trace.experts.values(), *trace.weights.values())} == {(3, 1)}


def test_shapes_follow_the_schedule_and_floors_pad(model):
    counts = [0, 5] + [1] * (len(model.schedule) - 2)
    trace = model.trace(IDS, model.make_schedule(counts, floor=0.15))
    assert [picks.shape for picks in trace.experts.values()] == [(48, count) for count in counts]
    dropped = trace.experts[1] < 0
    assert dropped.any() and not dropped[:, 0].any()
    assert not trace.weights[1][dropped].any() and not trace.scores[1][dropped].any()
    assert trace.load[1].sum() == (~dropped).sum()
    assert (trace.load[0].sum(), trace.entropy[0], trace.reuse[0]) == (0, 0, 0)


def test_spared_tokens_widen_a_trace(model):
    picks = model.trace(IDS, pymoe.Schedule([1] * len(model.schedule), spared=2)).experts[0]
    assert (picks >= 0).sum(axis=1).tolist() == [model.schedule[0]] * 2 + [1] * 46


def test_a_trace_does_not_depend_on_the_size_of_steps(model, monkeypatch):
    schedule = model.make_schedule(5, floor=0.2)
    whole = model.trace(IDS, schedule)
    stepping = pymoe.load(model_path("qwen3moe"), threads=2)
    monkeypatch.setattr(stepping._engine().runner, "batch_tokens", 5)
    assert_same_routing(stepping.trace(IDS, schedule), whole)


def test_generated_tokens_are_traced_to_the_last(model):
    trace = model.trace("the cat", max_tokens=9, temperature=1, seed=3)
    completion = model.generate("the cat", 9, temperature=1, seed=3)
    assert completion.tokens and trace.tokens == completion.prompt_tokens + completion.tokens
    assert trace.prompt_length == len(completion.prompt_tokens)
    assert_same_routing(trace, model.trace(trace.tokens))


def test_pieces_make_up_the_text(model):
    assert "".join(model.trace("naïve 日本語 🙂").pieces).endswith("naïve 日本語 🙂")


def test_tracing_leaves_the_ordinary_program_alone(model):
    before, program = model.logits(IDS), model._engine().runner.program()
    model.trace(IDS)
    assert model._engine().runner.program() is program and np.array_equal(model.logits(IDS), before)


def test_load_entropy_and_reuse():
    trace = made_up([[0, 1], [1, 2], [1, -1], [3, 1], [2, 0], [3, -1]], experts=5)
    assert trace.load[3].tolist() == [2, 4, 2, 2, 0]
    assert trace.entropy[3] == pytest.approx(0.6 * np.log2(5) + 0.4 * np.log2(2.5))
    assert trace.reuse[3] == 3 / 8
    assert made_up([[0, 1]], experts=2).reuse[3] == 0


@settings(max_examples=10)
@given(st.lists(st.integers(0, 200), min_size=1, max_size=6), st.integers(0, 4), st.sampled_from([".json", ".npz"]))
def test_files_load_back(model, tmp_path, ids, count, suffix):
    trace = model.trace(ids, model.make_schedule(count, floor=0.2), max_tokens=2, temperature=0)
    trace.save(path := tmp_path / f"trace{suffix}")
    back = pymoe.Trace.read(path)
    assert_same_routing(back, trace)
    assert (back.model_name, back.prompt_length, back.reuse) == (trace.model_name, len(ids), trace.reuse)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.update(version=4), "version 4; this pymoe reads up to 3"),
        (lambda d: d.pop("format"), "not a trace"),
        (lambda d: d.pop("pieces"), "lacks 'pieces'"),
        (lambda d: d.update(pieces=[1, 2]), "as many ids as strings"),
        (lambda d: d.update(layers=[]), "layers is not a dict"),
        (lambda d: d["layers"]["3"].update(weights=[[1]]), "do not fit"),
        (lambda d: d["layers"]["3"].update(experts=[[0], [4]]), "outside its 4"),
        (lambda d: d["layers"]["3"].update(scores=[["a"], [1]]), "damaged"),
    ],
)
def test_damaged_json_is_refused(tmp_path, damage, message):
    made_up([[0], [1]], experts=4).save(path := tmp_path / "trace.json")
    document = json.loads(path.read_text())
    damage(document)
    path.write_text(json.dumps(document))
    with pytest.raises(pymoe.InputError, match=message):
        pymoe.Trace.read(path)


def test_other_files_are_refused(tmp_path):
    made_up([[0], [1]], experts=4).save(tmp_path / "cut.npz")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "cut.npz").read_bytes()[:-40])
    np.savez(tmp_path / "other.npz", a=[1])
    (tmp_path / "empty.json").touch()
    for name in ("cut.npz", "other.npz", "empty.json", "absent.npz", "absent.json", "report.html"):
        with pytest.raises(pymoe.InputError, match=re.escape(name)):
            pymoe.Trace.read(tmp_path / name)


def test_what_cannot_be_traced(model):
    with pytest.raises(pymoe.ModelError, match="no experts"):
        pymoe.load(model_path("llama")).trace([1])
    with pytest.raises(pymoe.InputError, match="no tokens"):
        model.trace([])
    with pytest.raises(pymoe.InputError, match="not in the vocabulary"):
        model.trace([10**6])
    with pytest.raises(pymoe.ContextError):
        pymoe.load(model_path("qwen3moe"), ctx_size=4).trace(IDS)


def test_the_command(model, tmp_path, capsys):
    command = ["trace", str(model.path), "-p", "the cat", "-t", "1", "-o"]
    assert main([*command, str(tmp_path / "t.npz"), "-n", "4", "-lec", "1"]) == 0
    assert_same_routing(pymoe.Trace.read(tmp_path / "t.npz"), model.trace("the cat", 1, max_tokens=4, temperature=0))
    assert main([*command, str(tmp_path / "t.txt")]) == 1
    assert ".html, .json, .npz" in capsys.readouterr().err
    assert main([*command, str(tmp_path / "t.json"), "-n", "-2"]) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["t.npz"]


@pytest.mark.parametrize("case", ["glm4moe", "olmoe"])
def test_a_table_of_many_texts_explains_every_pick(case, tmp_path):
    pandas = pytest.importorskip("pandas")
    traces = pymoe.load(model_path(case)).trace_many(['=1+1, "so"\n', IDS])
    traces.save(tmp_path / "table.csv")
    table, saved = pandas.DataFrame(traces.table()), pandas.read_csv(tmp_path / "table.csv", keep_default_na=False)
    pandas.testing.assert_frame_equal(saved.drop(columns="piece"), table.drop(columns="piece"), check_dtype=False)
    assert (table.piece[0], saved.piece[0]) == ("=", "'=")
    assert (case == "glm4moe") == table.selection_bias.any()
    for (text, layer, position), rows in table.groupby(["text", "layer", "position"]):
        ran = rows[rows["rank"] >= 0].sort_values("rank")
        assert ran.expert.tolist() == traces[text].experts[layer][position].tolist()
        assert ran.weight.tolist() == traces[text].weights[layer][position].tolist()
        assert set(ran.index) == set((rows.score + rows.selection_bias).nlargest(len(ran)).index)
