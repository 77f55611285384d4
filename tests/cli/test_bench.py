"""`pymoe bench` and bench/compare.py. The peers are mocks whose speeds are known; ours are never judged."""

import csv
import importlib.util
import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from command_line import error_line, json_output, mock_peer, output
from golden_models import CASES, model_path

from pymoe.benchmark import bandwidth
from pymoe.benchmark.peers import Peer
from pymoe.engine.runner import Runner
from pymoe.kernels import _runtime

MODEL = model_path("granitemoe")
SHORT = ("-p", 8, "-n", 4, "-r", 1, "-t", 1)


@pytest.fixture(autouse=True)
def small_bandwidth_test(monkeypatch):
    monkeypatch.setattr(bandwidth, "LEAST_MEGABYTES", 1)
    monkeypatch.setattr(bandwidth, "THREAD_MEGABYTES", 1)


def mock_speed(row, speed=1000):
    return speed / (1 + row["n_depth"] + (row["n_prompt"] + row["n_gen"] - 1) / 2)


def test_lists_give_every_combination():
    rows = json_output("bench", MODEL, "-p", "4,8", "-p", 4, "-n", 2, "-d", "0, 5,", "-t", "1,2", "-r", 2)
    cases = [(row["n_threads"], row["n_depth"], row["n_prompt"], row["n_gen"]) for row in rows]
    assert cases == [(t, d, *test) for t in (1, 2) for d in (0, 5) for test in ((4, 0), (8, 0), (0, 2))]
    for row in rows:
        assert row["engine"] == "pymoe" and row["ratio"] is None and len(row["samples_ts"]) == 2
        assert row["avg_ts"] == pytest.approx(np.mean(row["samples_ts"]))
        assert row["stddev_ts"] == pytest.approx(np.std(row["samples_ts"], ddof=1))


def test_the_depth_is_filled_once_and_each_repetition_starts_there(monkeypatch):
    steps, evaluate = [], Runner.evaluate

    def spy(runner, context, ids):
        steps.append((len(context), len(ids)))
        assert context.policy.schedule == [1, 1, 1, 1]
        return evaluate(runner, context, ids)

    monkeypatch.setattr(Runner, "evaluate", spy)
    output("bench", MODEL, "-p", 8, "-n", 2, "-d", 20, "-r", 2, "-t", 1, "-lec", 1)
    assert steps == [(0, 20), *[(20, 8)] * 3, (20, 1), *[(20, 1), (21, 1)] * 2]


def test_markdown_and_csv_hold_the_rows():
    lines = output("bench", MODEL, *SHORT).splitlines()
    assert [line.split("|")[2].strip() for line in lines[2:]] == ["pp8", "tg4"]
    rows = list(csv.DictReader(output("bench", MODEL, *SHORT, "-o", "csv").splitlines()))
    assert [(row["n_prompt"], row["n_gen"]) for row in rows] == [("8", "0"), ("0", "4")]


def test_the_share_of_bandwidth_counts_weights_and_cache():
    shallow, deep = json_output("bench", MODEL, "-p", 0, "-n", 1, "-d", "0,99", "-r", 1, "-lec", 2)
    assert deep["bytes_per_token"] == json_output("inspect", MODEL, "-lec", 2)["bytes_per_token"]
    assert deep["cache_bytes"] == pytest.approx(100 * shallow["cache_bytes"], rel=0.01)
    read = deep["median_ts"] * (deep["bytes_per_token"] + deep["cache_bytes"])
    assert deep["bandwidth_share"] == pytest.approx(read / deep["read_bandwidth"])


def test_no_share_is_claimed_under_floors():
    assert [row["bandwidth_share"] for row in json_output("bench", MODEL, *SHORT, "--expert-floor", 0.3)] == [None] * 2


@pytest.mark.parametrize("pattern", bandwidth.PATTERNS)
def test_every_pattern_reads_each_line_once(pattern):
    memory = np.frombuffer(np.random.default_rng(0).bytes(3 << 20), np.uint8)
    assert _runtime.read_memory(_runtime.Pool(2, 1), memory, *pattern) == memory[::64].sum()


def test_peers_with_and_without_depth_give_the_same_tests(tmp_path):
    slow, fast = mock_peer(tmp_path, "depth"), mock_peer(tmp_path, "gp")
    speeds = {str(slow): 1000, f"{fast} --speed 500,3000,2000": 3000}
    peers = [f"--peer={command}" for command in speeds]
    rows = json_output("bench", MODEL, "-p", 8, "-n", 4, "-d", "0,16", "-t", "1,2", "-r", 2, "--rounds", 2, *peers)
    assert [row["engine"] for row in rows] == ["pymoe", *speeds] * 8
    for row in rows:
        assert len(row["samples_ts"]) == 4
        assert row["derived"] == (row["test"] == "pp8 @ d16" and row["engine"].startswith(str(fast)))
        if row["engine"] == "pymoe":
            assert row["ratio"] == pytest.approx(row["median_ts"] / mock_speed(row, 3000))
        else:
            assert row["median_ts"] == pytest.approx(mock_speed(row, speeds[row["engine"]]))
    for peer in slow, fast:
        calls = [json.loads(line) for line in peer.with_suffix(".log").read_text().splitlines()]
        assert [call[:4] for call in calls] == [["-m", str(MODEL), "-t", "1,2"]] * 2


def test_a_derived_time_that_noise_has_swallowed_gives_no_ratio(tmp_path, monkeypatch):
    monkeypatch.setattr(Peer, "seconds", lambda self, model, plan: {case: [-0.1] for case in plan})
    arguments = "bench", MODEL, "-p", 8, "-n", 0, "-d", 16, "--rounds", 1, "--peer", mock_peer(tmp_path, "gp")
    ours, theirs = json_output(*arguments)
    assert ours["ratio"] is None and theirs["median_ts"] is None
    assert "unclear" in (table := output(*arguments)) and "Derived" in table


def test_a_peer_s_words_stay_text(tmp_path):
    (folder := tmp_path / "with space").mkdir()
    peer = mock_peer(folder, "depth")
    output("bench", MODEL, *SHORT, "--rounds", 1, "--peer", peer, "--peer", f"'{peer}' --note '$HOME; *'")
    assert json.loads(peer.with_suffix(".log").read_text().splitlines()[1])[-2:] == ["--note", "$HOME; *"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-p", "x"], "expected counts from 0 up"),
        (["-t", "0"], "expected counts from 1 up"),
        (["-p", 0, "-n", 0], "nothing to time"),
        (["-r", 0], "repetitions is 0"),
        (["--rounds", -1], "rounds is -1"),
        (["-c", 100], "512 tokens do not fit"),
        (["--peer", "{}.absent"], "no program that can be run"),
        (["--peer", ""], "no program that can be run"),
        (["--peer", "{} 'open"], "no closing quotation"),
        ([*SHORT, "--peer", "{} --wrong 1"], "status 1: error: invalid parameter for argument: --wrong"),
        ([*SHORT, "--peer", "{} -t 5"], "no time for pp8 at -t 1"),
        ([*SHORT, "-d", 4, "--peer", "{}"], "neither -d nor -gp"),
    ],
)
def test_mistakes_are_one_line(flags, message, tmp_path):
    peer = mock_peer(tmp_path, "plain")
    assert message in error_line("bench", MODEL, *(str(flag).format(peer) for flag in flags))


@pytest.mark.parametrize("case", CASES)
def test_a_profile_accounts_for_all_time_and_bytes(case):
    prefill, decode = json_output("bench", model_path(case), "-p", 8, "-n", 4, "-r", 2, "-t", 2, "--profile")
    for profile in prefill["profile"], decode["profile"]:
        assert sum(entry["share"] for entry in profile["operations"]) == pytest.approx(1)
        assert sum(entry["serial_share"] for entry in profile["operations"]) == pytest.approx(profile["serial_share"])
        assert 0 < profile["serial_share"] <= 1
    assert 1 < prefill["profile"]["barriers_per_layer"] < 30
    read = sum((entry["bytes_per_second"] or 0) * entry["seconds"] for entry in decode["profile"]["operations"])
    assert read == pytest.approx(4 * (decode["bytes_per_token"] + decode["cache_bytes"]), rel=0.01)


def test_a_profile_as_a_table():
    table = output("bench", MODEL, *SHORT, "--profile")
    assert table.count("barriers per layer") == 2 and "ffn_down_exps" in table


def test_compare_merges_rows_that_were_run_apart(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("compare", Path(__file__).parents[2] / "bench/compare.py")
    spec.loader.exec_module(compare := importlib.util.module_from_spec(spec))
    results, page, peer = tmp_path / "results.json", tmp_path / "speed.md", mock_peer(tmp_path, "gp")
    page.write_text(f"before\n{compare.START}\nstale\n{compare.END}\nafter\n")

    def run(*flags):
        common = *SHORT, "-d", 16, "--rounds", 1, "--results", results, "--page", page, f"--model=Tiny $1$={MODEL}"
        monkeypatch.setattr(sys, "argv", ["compare.py", *map(str, common + flags)])
        compare.main()
        return json.loads(results.read_text())["results"]

    run("--rows", "depth", "threads", f"--peer=other={peer}")
    stored = run("--rows", "depth", f"--peer=other={peer} --speed 4100", f"--peer=other={peer} --speed 9")
    assert [entry["row"] for entry in stored] == ["depth", "depth", "threads", "threads"]
    assert stored[0]["peers"]["other"]["flags"] == "--speed 4100"
    text = page.read_text()
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text and "200.0 \\*" in text
    assert str(tmp_path) not in text + results.read_text()
    assert "Tiny $1$: Decode 4 after 16" in "".join(ElementTree.parse(tmp_path / "speed.svg").getroot().itertext())
