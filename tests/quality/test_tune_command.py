"""`pymoe tune`, as a user meets it."""

import codecs
import json
import os
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from golden_models import model_path

import pymoe
from pymoe.cli.main import main
from pymoe.quality.calibration import built_in_text, split_text
from pymoe.quality.perplexity import measure
from pymoe.quality.tuning import Tuner

MODEL = model_path("granitemoe")
TEXT = built_in_text()[:1500] + "\nGrüße, 世界\n"


@pytest.fixture
def tune(tmp_path, capsys, monkeypatch):
    """Returns the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*flags, model=MODEL):
        status = main(["tune", str(model), "-t", "1", "-c", "64", "--chunks", "8", "-o", "tuned.json", *flags])
        return status, *capsys.readouterr()

    return run


def test_it_writes_a_schedule_that_runs_and_a_chart(tune):
    name = "<b>$x$ & 世界"
    status, out, _ = tune("--budget", "0.7", "--json", "--override-kv", f"general.name=str:{name}", "--chart", "c.svg")
    result, document = json.loads(out), json.loads(Path("tuned.json").read_text("utf-8"))
    assert status == 0 and document["version"] == 1 and document["model"]["architecture"] == "granitemoe"
    schedule = pymoe.load(MODEL, "tuned.json").schedule
    assert schedule == document["expert_layers"] == result["expert_layers"] and schedule.rescale and schedule.floors
    rows = result["held_out"]
    assert rows["trained"]["kl_divergence"] == 0 < rows["tuned"]["kl_divergence"]
    assert rows["tuned"]["cost"] == pytest.approx(0.7, abs=0.05) and rows["tuned"]["decode_speedup"] > 0
    assert any(name in text for text in ElementTree.parse(result["chart"]).getroot().itertext())


def test_a_limit_a_static_schedule_and_no_other_file(tune):
    status, out, _ = tune("--max-kl", "5", "--static")
    assert status == 0 and "uniform, rescaled" in out
    model = pymoe.load(MODEL)
    schedule = model.make_schedule("tuned.json")
    assert sum(schedule) < sum(model.schedule) and not schedule.floors and os.listdir() == ["tuned.json"]


def test_tuning_for_replies_writes_both_schedules(tune):
    status, out, _ = tune("--budget", "0.5", "--prompt-expert-layers", "3", "--json")
    model, row = pymoe.load(MODEL, "tuned.json"), json.loads(out)["held_out"]["tuned"]
    assert status == 0 and model.schedule.prompt == model.file_schedule and row["cost"] < 0.6
    held_out = split_text(model.tokenizer, built_in_text(), 64, 8).check
    schedules = [model.file_schedule, model.schedule, model.schedule.with_prompt(None)]
    _, both, one = (each.kl_divergence.value for each in measure(model.engine.runner, held_out, schedules))
    assert row["kl_divergence"] == pytest.approx(both, rel=1e-3) and both < one


def test_a_limit_holds_on_the_held_out_text_whatever_the_search_expected(tune, monkeypatch):
    for_limit = Tuner.for_limit
    monkeypatch.setattr(Tuner, "for_limit", lambda tuner, limit, static: for_limit(tuner, 30 * limit, static))
    assert json.loads(tune("--max-kl", "0.02", "--json")[1])["held_out"]["tuned"]["kl_divergence"] <= 0.02


def test_how_the_text_was_saved_makes_no_difference(tune):
    crlf = TEXT.replace("\n", "\r\n")
    saved = [TEXT.encode(), crlf.encode(), codecs.BOM_UTF8 + TEXT.encode(), crlf.encode("utf-16")]
    results = []
    for content in [*saved, codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), TEXT[::-1].encode()]:
        Path("text.txt").write_bytes(content)
        assert tune("--budget", "0.7", "-f", "text.txt")[0] == 0
        results.append(Path("tuned.json").read_bytes())
    assert len(set(results[:-1])) == 1 and results[-1] != results[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--budget", "0.5", "-p", "Too little."], r"too short: it has \d+ tokens; expected 512"),
        (["--budget", "0.5", "-p", ""], "too short"),
        (["--budget", "0.5", "-f", "missing.txt"], "cannot read missing.txt"),
        *((["--budget", budget], "the budget is") for budget in ("0", "-1", "nan", "50")),
        *((["--max-kl", limit], "the KL limit is") for limit in ("0", "nan", "inf")),
        (["--budget", "0.5", "--max-kl", "1"], "not allowed with"),
        (["--budget", "0.5", "--chunks", "1"], "number of chunks"),
        (["--budget", "0.5", "-c", "2"], "context size"),
        (["--budget", "0.5", "-o", "no/folder.json"], "cannot write"),
        (["--budget", "0.5", "--chart", "chart.png"], "ends in .svg"),
        (["--budget", "0.5", "--chart", "no/chart.svg"], "cannot write"),
        (["--budget", "0.5", "-o", "."], "cannot write"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(tune, flags, message):
    status, out, err = tune(*flags)
    assert status and not out and re.fullmatch(f"pymoe: error: .*{message}.*\n", err)
    assert not list(Path().iterdir())


def test_the_text_is_not_written_over(tune):
    Path("text.txt").write_text(TEXT, "utf-8")
    assert "is an input" in tune("--budget", "0.5", "-f", "text.txt", "-o", "text.txt")[2]
    assert Path("text.txt").read_text("utf-8") == TEXT


def test_a_dense_model_has_nothing_to_tune(tune):
    assert "nothing to tune" in tune("--budget", "0.5", model=model_path("llama"))[2]


def test_a_schedule_for_another_model_is_refused(tune):
    tune("--budget", "0.5")
    with pytest.raises(pymoe.ScheduleError, match=r"made for another model.*architecture is 'granitemoe'"):
        pymoe.load(model_path("qwen3moe"), "tuned.json")


def test_held_out_chunks_are_not_searched_and_both_span_the_text():
    tokenizer = pymoe.load(MODEL).tokenizer
    search, check = split_text(tokenizer, " ".join(map(str, range(10_000))), 64, 8)
    assert (len(search), len(check)) == (6, 2) and not any(chunk in search for chunk in check)
    assert all(int(tokenizer.decode(chunks[-1]).split()[-2]) > 7000 for chunks in (search, check))


def test_of_a_long_text_only_samples_are_tokenised_and_they_come_from_all_over_it(monkeypatch):
    tokenizer, lengths = pymoe.load(model_path("granitemoe")).tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **rest: lengths.append(len(text)) or encode(text, **rest))
    search, check = split_text(tokenizer, "".join(f"{digit} " * 100_000 for digit in range(8)), 64, 8)
    assert {tokenizer.decode(chunk).split()[-2] for chunk in search + check} == set("01234567")
    assert max(lengths) < 20_000
