"""`pymoe perplexity` against the same figures from whole logits in double precision."""

import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
from command_line import error_line, json_output, output
from golden_models import model_path
from scipy.special import log_softmax
from scipy.stats import sem

import pymoe
from pymoe.quality import perplexity as quality

MODEL = model_path("qwen3moe")
TEXT = "A router sends each token to a few experts, and weighs what they give back. <|endoftext|>\n" * 3


def chunks_of(model, size):
    ids = pymoe.load_tokenizer(model.path).encode(TEXT[:-1], parse_special=False)
    return np.array(ids[: len(ids) // size * size]).reshape(-1, size)


def predictions(model, chunks, schedule=None):
    first = chunks.shape[1] // 2
    logits = np.concatenate([model.logits(chunk, schedule)[first:-1] for chunk in chunks])
    return log_softmax(logits.astype(np.float64), axis=1), chunks[:, first + 1 :].ravel()


@pytest.mark.parametrize(("size", "rows"), [(32, 1000), (33, 5), (4, 0)])
@pytest.mark.parametrize("case", ["qwen3moe", "nemotron-puzzle"])
def test_figures_equal_those_from_whole_logits(case, size, rows, monkeypatch):
    monkeypatch.setattr("pymoe.engine.runner.LOGIT_BYTES", rows * 4 * 320)
    model = pymoe.load(model_path(case))
    chunks = chunks_of(model, size)
    (base, _), (ours, following) = predictions(model, chunks), predictions(model, chunks, 1)
    losses = -ours[np.arange(len(ours)), following]
    divergences, agreements = (np.exp(base) * (base - ours)).sum(1), 1.0 * (base.argmax(1) == ours.argmax(1))
    wanted = {
        "perplexity": np.exp(losses.mean()),
        "stderr": np.exp(losses.mean()) * sem(losses),
        "base_perplexity": np.exp(-base[np.arange(len(base)), following].mean()),
        "kl_divergence": divergences.mean(),
        "kl_divergence_stderr": sem(divergences),
        "top1_agreement": agreements.mean(),
        "top1_agreement_stderr": sem(agreements),
        "mean_experts": 1,
        "scored_tokens": len(losses),
    }
    found = json_output("perplexity", model.path, "-p", TEXT, "-c", size, "-lec", 1)
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize("case", ["qwen3moe", "nemotron-puzzle"])
def test_a_prompt_s_schedule_reads_the_half_that_is_not_scored(case):
    model = pymoe.load(model_path(case), threads=1)
    chunks, ours = chunks_of(model, 32)[:2], []
    for chunk in chunks:
        (session := model.session(2)).eval(chunk[:16])
        ours += [session.eval([token], 1) for token in chunk[16:-1]]
    ours, (base, _) = log_softmax(np.array(ours, float), axis=1), predictions(model, chunks)
    found = json_output(
        "perplexity", model.path, "-p", TEXT, "-c", 32, "--chunks", 2, "-lec", 1, "--prompt-expert-layers", 2
    )
    assert found["kl_divergence"] == pytest.approx((np.exp(base) * (base - ours)).sum(1).mean(), rel=1e-3)
    assert found["mean_experts"] == 1 and max(found["prompt_schedule"]) == 2
    assert (
        model.perplexity(TEXT, 1, prompt_expert_layers=2, ctx_size=32, chunks=2).kl_divergence.value
        == found["kl_divergence"]
    )


def test_several_schedules_give_a_row_each_as_alone_and_a_chart(tmp_path):
    pymoe.load(MODEL).make_schedule(floor=0.25).save(path := tmp_path / "<a>.json")
    line, specs = ("perplexity", MODEL, "-p", TEXT, "-c", 32, "-t", 1), ["1", "3", "0:2,1-2:1", str(path)]
    flags = [word for spec in specs for word in ("-lec", spec)]
    rows = json_output(*line, *flags, "--chart", tmp_path / "c.svg")
    for spec, row in zip(specs, rows, strict=True):
        assert json_output(*line, "-lec", spec).items() <= row.items()
        assert row["prefill_per_second"] > 0 < row["decode_per_second"]
    assert [row["bytes_per_token"] for row in rows[:3]] == [
        json_output("inspect", MODEL, "-lec", spec)["bytes_per_token"] for spec in specs[:3]
    ]
    assert rows[1]["kl_divergence"] == 0 < rows[3]["kl_divergence"] < rows[0]["kl_divergence"]
    table = output(*line, *flags).splitlines()
    assert f"{rows[0]['kl_divergence']:.4f}" in table[1] and table[1].endswith("  1, rescaled")
    assert table[4].endswith("<a>.json: 3 at most, rescaled")
    assert {"1, rescaled", "MB read for a token"} <= set(ElementTree.parse(tmp_path / "c.svg").getroot().itertext())
    assert "cannot run 99" in error_line(*line, "-lec", 1, "-lec", 99)
    assert "give another" in error_line(*line, "--chart", tmp_path / "c.svg")


def test_a_bos_replaces_the_first_token_of_each_chunk():
    overrides = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 1}
    tokenizer = pymoe.load(MODEL, override_kv=overrides).tokenizer
    ids = tokenizer.encode(TEXT)
    assert quality.text_chunks(tokenizer, TEXT, 8, 2) == [ids[:8], [1, *ids[9:16]]]


def test_only_other_routing_is_compared():
    arguments = "perplexity", MODEL, "-p", TEXT, "-c", 32, "--chunks", 2
    plain = json_output(*arguments, "-lec", 3)
    assert "kl_divergence" not in plain and plain["chunks"] == 2
    assert f"{plain['perplexity']:.4f}" in output(*arguments)
    overridden = json_output(*arguments, "--override-kv", "qwen3moe.expert_used_count=int:1,2,3")
    assert overridden["base_perplexity"] == plain["perplexity"] and overridden["mean_experts"] == 2
    assert f"{overridden['kl_divergence']:.4f}" in output(*arguments, "-lec", "1,2,3")


def test_floors_count_the_experts_that_ran():
    model = pymoe.load(MODEL)
    trace = model.trace(chunks_of(model, 32)[0, :-1], model.make_schedule(floor=0.25))
    wanted = np.mean([(trace.experts[layer] >= 0).sum(1) for layer in range(3)])
    found = json_output("perplexity", MODEL, "-p", TEXT, "-c", 32, "--chunks", 1, "--expert-floor", 0.25)
    assert 1 < wanted < 3 and found["mean_experts"] == pytest.approx(wanted)


def test_a_long_chunk_s_logits_are_never_held_at_once(monkeypatch):
    monkeypatch.setattr("pymoe.engine.runner.LOGIT_BYTES", 16 * 4 * 320)
    model, chunk = pymoe.load(MODEL, threads=1), list(range(256)) * 8
    model.logits([1])
    tracemalloc.start()
    try:
        quality.measure(model._engine().runner, [chunk], [model.schedule, model.make_schedule(1)])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1024 * 4 * 320 / 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_way_a_text_was_saved_changes_nothing(encoding, tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding, newline="\r\n")
    common = "perplexity", MODEL, "-c", 32
    assert json_output(*common, "-f", path) == json_output(*common, "-p", TEXT)


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "too short"), (["-c", 3], "at least 4"), (["-c", 8, "--chunks", 0], "chunks is 0")],
)
def test_mistakes_are_one_line(flags, message):
    assert message in error_line("perplexity", MODEL, "-p", TEXT, *flags)
