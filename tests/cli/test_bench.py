"""`pymoe bench` and bench/compare.py. The peers are mocks whose speeds are known; ours are never judged."""

import csv
import importlib.util
import json
import sys
from datetime import datetime, timezone
from itertools import product
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from command_line import command, error_line, json_output, mock_peer, output
from golden_models import ALL_CASES, model_path

import pymoe
from pymoe.benchmark import bandwidth
from pymoe.benchmark.peers import Peer, Report
from pymoe.benchmark.timing import Stopwatch
from pymoe.engine.runner import Runner
from pymoe.generation.drafts.lengths import StepCosts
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


@pytest.fixture
def steps(monkeypatch):
    """For each step, the length of each of its contexts and the tokens that it gets."""
    seen, step = [], Runner.step

    def spy(runner, pieces, *others, **options):
        seen.append([(len(piece.context), len(piece.ids)) for piece in pieces])
        return step(runner, pieces, *others, **options)

    monkeypatch.setattr(Runner, "step", spy)
    return seen


def test_the_depth_is_filled_once_and_each_repetition_starts_there(steps):
    output("bench", MODEL, "-p", 8, "-n", 2, "-d", 20, "-r", 2, "-t", 1)
    assert steps == [[each] for each in [(0, 20), *[(20, 8)] * 3, (20, 1), *[(20, 1), (21, 1)] * 2]]


def test_a_batch_decodes_sequences_of_their_own_together_and_counts_all_their_tokens(steps, monkeypatch):
    seconds = Stopwatch.seconds
    monkeypatch.setattr(Stopwatch, "seconds", lambda *arguments: seconds(*arguments) and 2)
    (row,) = json_output("bench", MODEL, "-p", 0, "-n", 2, "-d", 5, "-np", 3, "-r", 1, "-t", 1)
    assert steps == [*[[(0, 5)]] * 3, [(5, 1)] * 3, [(5, 1)] * 3, [(6, 1)] * 3]
    assert (row["test"], row["n_parallel"], row["median_ts"], row["bandwidth_share"]) == ("tg2 x3 @ d5", 3, 3, None)


def test_drafts_are_timed_on_replies(tmp_path, monkeypatch):
    replies, generate = [], pymoe.Model.generate_many
    monkeypatch.setattr(pymoe.Model, "generate_many", lambda *a, **k: replies.append(generate(*a, **k)) or replies[-1])
    monkeypatch.setattr(StepCosts, "best_lengths", lambda _, offers, room: (2, [len(o.chances[:2]) for o in offers]))
    (prompt := tmp_path / "prompt.txt").write_text("Say something.")
    flags = "-p", 0, "-n", 12, "-r", 1, "-t", 1, "-md", MODEL, "-f", prompt
    _, _, *rows = json_output("bench", MODEL, *flags, "--draft", "off,head", "-np", "1,2")
    assert [(row["test"], row["draft"]) for row in rows] == list(product(["reply12", "reply12 x2"], ["off", "head"]))
    timed = replies[1::2]  # each follows a warm-up
    assert timed[0] == timed[1] and timed[2] == timed[3] and timed[2][0] != timed[2][1]
    assert "Say something." in pymoe.load_tokenizer(MODEL).decode(timed[0][0].prompt_tokens)
    for row, batch in zip(rows, timed, strict=True):
        assert row["drafted_tokens"] == sum(reply.timings.drafted_tokens for reply in batch)
        assert row["accepted_tokens"] == sum(reply.timings.accepted_tokens for reply in batch)
    assert rows[0]["drafted_tokens"] == 0 < rows[1]["drafted_tokens"]
    assert rows[1]["median_ts"] == pytest.approx(timed[1][0].timings.decode_per_second)


def test_a_draft_model_alone_asks_for_the_built_in_tasks():
    lines = output("bench", MODEL, "-p", 0, "-n", 3, "-r", 1, "-t", 1, "-md", MODEL).splitlines()[3:]
    assert [(line.split("|")[2].strip(), line.split()[-2]) for line in lines] == list(
        product(["edit3", "chat3"], ["off", "auto"])
    )


@pytest.mark.parametrize(
    ("flags", "field", "values"),
    [
        ("-ctk f16,q8_0", "type_k", ["f16", "q8_0"]),
        ("-ctv q8_0 -ctv i16,q8_0", "type_v", ["q8_0", "i16"]),
        ("--expert-floor 0,0.2", "expert_floor", [0, 0.2]),
        ("-lec 1 -lec 2", "routing", ["1, rescaled", "2, rescaled"]),
        ("-lec 1 --no-expert-rescale --expert-rescale", "routing", ["1, plain top-k", "1, rescaled"]),
        ("--memory-budget off,1Gi", "memory_budget", [None, 1 << 30]),
        ("--memory-budget 1G --prefer-resident 0,0.5", "prefer_resident", [0, 0.5]),
        ("--repack 0,1", "repack", [False, True]),
        ("--repack --no-repack", "repack", [True, False]),
    ],
)
def test_every_setting_takes_a_list(flags, field, values):
    rows = json_output("bench", model_path("gpt-oss-mxfp4"), "-p", 2, "-n", 0, "-r", 1, "-t", 1, *flags.split())
    assert [row[field] for row in rows] == values


@pytest.mark.parametrize("form", ["md", "json", "jsonl", "csv"])
def test_a_setting_that_fails_costs_no_other_its_rows(form, tmp_path):
    status, out, err = command("bench", MODEL, tmp_path / "none.gguf", *SHORT, "-lec", 99, "-lec", 1, "-o", form)
    assert (status, out.count("pp8"), out.count("tg4")) == (1, 1, 1)
    assert "99" in err.splitlines()[-1] and "none.gguf" in err.splitlines()[-1]


@pytest.mark.parametrize(("error", "status"), [(MemoryError, 1), (KeyboardInterrupt, 130)])
def test_a_test_that_fails_costs_no_earlier_one_its_row(error, status, monkeypatch):
    def seconds(watch, case):
        if case.n_gen:
            raise error
        return 2

    monkeypatch.setattr(Stopwatch, "seconds", seconds)
    found, out, _ = command("bench", MODEL, *SHORT, "--json")
    assert (found, [(row["test"], row["median_ts"]) for row in json.loads(out)]) == (status, [("pp8", 4)])


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--wrong 1", "status 1: error: invalid parameter for argument: --wrong"), ("-t 5", "no time for pp8 at -t 1")],
)
def test_a_peer_that_fails_leaves_the_other_rows_and_no_ratio(flags, message, tmp_path):
    peer = mock_peer(tmp_path, "depth")
    status, out, err = command("bench", MODEL, *SHORT, "--json", "--peer", peer, "--peer", f"{peer} {flags}")
    assert status == 1 and message in err
    assert [(row["engine"], row["ratio"]) for row in json.loads(out)] == [("pymoe", None), (str(peer), None)] * 2


def test_rows_record_versions_the_date_and_a_peer_s_fastest_setting_and_cache_types(tmp_path):
    peer, start = mock_peer(tmp_path, "depth"), datetime.now(timezone.utc).replace(microsecond=0)
    flags = "-ctk", "q8_0", "--rounds", 1, "--peer", f"{peer} --speed 5,30,20", "--peer", f"{peer} -ctk q4_0"
    ours, listed, own_type, *_, batch = json_output("bench", MODEL, *SHORT, "-np", "1,2", *flags)
    assert (ours["version"], listed["version"]) == (pymoe.__version__, "abc (7)")
    assert start <= datetime.strptime(ours["test_time"], "%Y-%m-%dT%H:%M:%S%z") <= datetime.now(timezone.utc)
    assert (listed["best_setting"], own_type["best_setting"]) == ("speed=30", None)
    assert (listed["type_k"], listed["type_v"], own_type["type_k"]) == ("q8_0", "f16", "q4_0")
    assert (batch["engine"], batch["test"], batch["ratio"]) == ("pymoe", "tg4 x2", None)
    assert "speed=30" in output("bench", MODEL, *SHORT, *flags)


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
        assert [call[:4] for call in calls] == [["-m", str(MODEL), "-t", threads] for threads in "1122"]


def test_a_derived_time_that_noise_has_swallowed_gives_no_ratio(tmp_path, monkeypatch):
    monkeypatch.setattr(Peer, "run", lambda self, model, plan, types: {case: Report([-0.1]) for case in plan})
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
        (["-ctk", "f16,q4_0"], "expected some of i16 f16 q8_0"),
        (["--repack", "0,2"], "expected 0, 1, auto"),
        (["-n", 0, "-np", 2], "tests of decode"),
        (["-n", 1, "--draft", "auto"], "drafts need at least 2"),
        ([*SHORT, "-d", 4, "--peer", "{}"], "neither -d nor -gp"),
    ],
)
def test_mistakes_are_one_line(flags, message, tmp_path):
    peer = mock_peer(tmp_path, "plain")
    assert message in error_line("bench", MODEL, *(str(flag).format(peer) for flag in flags))


@pytest.mark.parametrize("case", ALL_CASES)
def test_a_profile_accounts_for_all_time_and_bytes(case):
    prefill, decode = json_output("bench", model_path(case), "-p", 8, "-n", 4, "-r", 2, "-t", 1, "--profile")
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


@pytest.mark.slow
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
