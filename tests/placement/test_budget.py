"""Under a memory budget, results are those in RAM, and a file that changes is an error."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from golden_models import CASES, MOE_CASES, expected, model_path
from hypothesis import given, settings
from hypothesis import strategies as st

import pymoe
from pymoe.cli.main import main
from pymoe.engine.step import Piece, Taps
from pymoe.files.model_file import ModelFile
from pymoe.files.reader import Reader
from pymoe.files.writer import write_gguf
from pymoe.placement.disk import tables
from pymoe.placement.disk.division import Footprint
from pymoe.placement.disk.frames import ABSENT, Frames

IDS = expected("qwen3moe")["tokens"].tolist()


def budget(case, share):
    """Room for about that share of the experts."""
    engine = pymoe.load(model_path(case))._engine()
    footprint = Footprint(engine.file, engine.graph)
    return int((footprint.least_budget + share * footprint.expert_bytes) / (0.9 if share else 1))


def decode(model, ids, schedule=None):
    session = model.session(schedule)
    return np.stack([session.eval([token]) for token in ids])


@pytest.fixture
def copied(tmp_path):
    return shutil.copy(model_path("qwen3moe"), tmp_path / "model.gguf")


@pytest.mark.parametrize("share", [0, 0.3, 2])
@pytest.mark.parametrize("case", CASES)
def test_logits_are_those_in_ram(case, share):
    ids, schedule = expected(case)["tokens"], expected(case).get("schedule") if case in MOE_CASES else None
    mapped, model = pymoe.load(model_path(case)), pymoe.load(model_path(case), memory_budget=budget(case, share))
    wanted = mapped.logits(ids)
    assert np.array_equal(model.logits(ids), wanted)
    assert np.array_equal(model.session().eval(ids), wanted[-1])
    assert np.array_equal(decode(model, ids[:6], schedule), mapped.logits(ids[:6], schedule))


def test_quantised_experts_give_the_logits_in_ram(isa, monkeypatch):
    path = model_path("gpt-oss-mxfp4")
    model = pymoe.load(path, memory_budget=budget("gpt-oss-mxfp4", 0.3))
    assert np.array_equal(model.logits(IDS), pymoe.load(path).logits(IDS)) and model.expert_reads.misses


def test_a_set_of_shards(tmp_path):
    whole = ModelFile(model_path("qwen3moe"))
    for number in range(2):
        path = tmp_path / f"m-{number + 1:05}-of-00002.gguf"
        keys = whole.metadata.typed | {"SPLIT.no": number, "SPLIT.count": 2}  # the writer drops the real ones
        write_gguf(path, keys, dict(list(whole.tensors.items())[number::2]))
        path.write_bytes(path.read_bytes().replace(b"SPLIT.", b"split."))
    model = pymoe.load(tmp_path / "m-00002-of-00002.gguf", memory_budget=budget("qwen3moe", 0.3))
    assert np.array_equal(model.logits(IDS), pymoe.load(whole.path).logits(IDS))


def test_mixed_steps_with_taps_and_forced_experts():
    def run(**arguments):
        model, taps = pymoe.load(model_path("qwen3moe"), **arguments), Taps(routing=True)
        runner = model._engine().runner
        contexts = [runner.context(model.make_schedule(count)) for count in (0, 1, 8)]
        pieces = [Piece(contexts[0], IDS[:3], 0), Piece(contexts[1], IDS[:9], 2, {1: np.full((9, 1), 5)})]
        logits = [runner.step([*pieces, Piece(contexts[2], IDS[:5])]), runner.step([Piece(contexts[0], IDS[:2], 0)])]
        return np.concatenate([*logits, runner.step(pieces, taps)]), taps.experts[0][0]

    for found, wanted in zip(run(memory_budget=budget("qwen3moe", 0.2)), run(), strict=True):
        assert np.array_equal(found, wanted)


def test_a_prompt_reads_each_expert_once_and_a_large_cache_never_again():
    engine, taps = pymoe.load(model_path("qwen3moe"))._engine(), Taps(routing=True)
    engine.runner.evaluate(engine.runner.context(engine.file_schedule), IDS, taps=taps)
    picked = sum(len(np.unique(experts)) for experts in taps.experts.values())
    small, large = (pymoe.load(model_path("qwen3moe"), memory_budget=budget("qwen3moe", share)) for share in (0, 2))
    for model in (small, large, large):
        model.logits(IDS)
    assert (small.expert_reads.hits, small.expert_reads.misses) == (0, picked)
    assert small.expert_reads.bytes_read == picked * engine.graph.mixtures[0].expert_bytes
    assert (large.expert_reads.misses, large.expert_reads.hit_rate) == (picked, 0.5)


def test_embedding_rows_are_forgotten_and_read_again(monkeypatch):
    monkeypatch.setattr("pymoe.placement.disk.tables._TABLE_BYTES", 10_000)
    model = pymoe.load(model_path("qwen3moe"), memory_budget="1G")
    assert np.array_equal(decode(model, IDS[:8] * 2), pymoe.load(model_path("qwen3moe")).logits(IDS[:8] * 2))


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 12), min_size=1, max_size=4), min_size=1, max_size=4))
def test_a_step_fetches_the_very_rows_that_its_hashes_name(steps):
    """A tiny table lies in a sector or two, so here only the rows that were asked for are left whole."""
    mapped, model = (_hashing_model(budget) for budget in ("off", "20M"))
    boundary = next(op.options["boundary"] for op in model._engine().graph.ops if "boundary" in op.options)
    sessions, run = (mapped.session(), model.session()), tables.Table.run

    def run_exactly(table, *arguments):
        table._forget()
        run(table, *arguments)
        rows = table._memory[table._whole.lead :][: table._whole.size].reshape(-1, table._stride)
        rows[[row for row in range(len(rows)) if row not in table._rows]] = 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables.Table, "run", run_exactly)
        for step in steps:
            assert np.array_equal(*(each.eval([17 * id if id > 2 else boundary for id in step]) for each in sessions))


@cache
def _hashing_model(budget):
    return pymoe.load(model_path("qwen4exp"), threads=1, memory_budget=budget)


def test_a_thread_generates_after_the_main_thread_has_returned():
    program = f"""
import pymoe, threading
model = pymoe.load({str(model_path("qwen3moe"))!r}, threads=1, memory_budget="20M")
def work():
    threading.main_thread().join()
    print(model.generate([30, 31], 8, temperature=0).tokens)
threading.Thread(target=work).start()
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert json.loads(printed) == pymoe.load(model_path("qwen3moe")).generate([30, 31], 8, temperature=0).tokens


def test_a_draft_head_shares_the_budget_or_is_left_out():
    path = model_path("glm4moe")
    with pytest.raises(pymoe.InputError, match="no room for its draft head"):
        pymoe.load(path, memory_budget=budget("glm4moe", 0), draft="head")
    drafting, plain = (pymoe.load(path, memory_budget="1G", draft=mode) for mode in ("head", "off"))
    replies = [model.generate(IDS, 9, seed=0, ignore_eos=True) for model in (drafting, plain)]
    assert replies[0] == replies[1] and replies[0].timings.drafted_tokens
    assert drafting.expert_reads.misses > plain.expert_reads.misses


@pytest.mark.parametrize("case", ["qwen3moe", "deepseek2", "deepseek3"])
def test_preferring_residents_reads_less_and_leaves_prompts_and_bans_alone(case):
    size = budget(case, 0.5)
    plain, leaning = (pymoe.load(model_path(case), memory_budget=size, prefer_resident=lead) for lead in (0, 5))
    assert not np.array_equal(decode(plain, IDS), decode(leaning, IDS))
    assert leaning.expert_reads.misses < plain.expert_reads.misses
    assert np.array_equal(plain.logits(IDS), leaning.logits(IDS))
    banned = plain.make_schedule(ban=dict.fromkeys(plain._engine().graph.mixtures, (0,)))
    assert np.array_equal(decode(plain, IDS[:9], banned), decode(leaning, IDS[:9], banned))


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(b"junk")
    os.utime(path, ns=(0, 0))


@pytest.mark.parametrize(
    ("harm", "message"),
    [(lambda path: os.truncate(path, 0), "has shrunk"), (os.unlink, "was deleted"), (overwrite, "was written to")],
)
@pytest.mark.parametrize("midway", [False, True])
def test_a_file_that_changes_is_an_error(copied, harm, message, midway, monkeypatch):
    session = pymoe.load(copied, memory_budget=budget("qwen3moe", 0)).session()
    session.eval(IDS)
    read, harms = Reader.read, [harm]

    def read_after_harm(*arguments):
        if len(session) and harms and arguments[1].size > 1000:
            harms.pop()(copied)
        read(*arguments)

    if midway:
        monkeypatch.setattr(Reader, "read", read_after_harm)
    else:
        harm(copied)
    with pytest.raises(pymoe.ModelError, match=message):
        session.eval(IDS)
    assert len(session) == len(IDS)
    with pytest.raises(pymoe.ModelError, match=message):
        session.save(copied.with_suffix(".session"))


def test_a_step_that_is_interrupted_harms_no_later_one(monkeypatch):
    model = pymoe.load(model_path("qwen3moe"), memory_budget=budget("qwen3moe", 0.3))
    wanted = model.logits(IDS)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with it ignored
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Frames, "fill", lambda *_: signal.raise_signal(signal.SIGINT))
        model.logits(IDS[::-1])
    assert np.array_equal(model.logits(IDS), wanted)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_reads_with_threads_of_its_own():
    model = pymoe.load(model_path("qwen3moe"), memory_budget=budget("qwen3moe", 0))
    wanted = model.logits(IDS)
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            os._exit(0 if np.array_equal(model.logits(IDS), wanted) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_model_that_does_not_fit_gets_a_budget(monkeypatch):
    model = pymoe.load(path := model_path("qwen3moe"))
    available = model.engine.store.weight_bytes
    assert model.expert_reads is None
    monkeypatch.setattr("pymoe.system.available_memory", lambda: available)
    assert 0.5 * available < pymoe.load(path).expert_reads.budget < available
    assert pymoe.load(path, memory_budget="off").expert_reads is None
    monkeypatch.setattr("pymoe.system.available_memory", lambda: 1000)
    assert pymoe.load(path).expert_reads is None


def test_too_small_a_budget_names_one_that_works():
    with pytest.raises(pymoe.InputError, match="needs at least") as caught:
        pymoe.load(model_path("qwen3moe"), memory_budget="1K")
    assert pymoe.load(
        model_path("qwen3moe"), memory_budget=str(caught.value).split("least ")[1].split()[0]
    ).expert_reads


@given(st.floats(0, 1.5))
def test_the_parts_stay_within_the_budget(share):
    footprint = _puzzle_footprint()
    size = footprint.least_budget + int(share * footprint.expert_bytes)
    division = footprint.divide(size)
    assert footprint.shared_bytes + division.working_bytes + division.cache_bytes <= size
    assert min(division.frames.values()) >= 1


@cache
def _puzzle_footprint():
    engine = pymoe.load(model_path("nemotron-puzzle"))._engine()
    return Footprint(engine.file, engine.graph)


@pytest.mark.parametrize("size", ["", "G", "-1G", "0", "4X", "1e9", "nan", "4 G B", "9" * 400, 0, -5, True, 1.5, b"4G"])
def test_bad_sizes(size):
    with pytest.raises(pymoe.InputError, match="the memory budget is"):
        pymoe.load(model_path("qwen3moe"), memory_budget=size)


@pytest.mark.parametrize("margin", [-1, float("nan"), float("inf"), "1", None])
def test_bad_margins(margin):
    with pytest.raises(pymoe.InputError, match="preference for resident experts"):
        pymoe.load(model_path("qwen3moe"), prefer_resident=margin)


def test_the_experts_that_are_picked_most_stay():
    frames = Frames(3, 8)
    for expert in [0, 1, 0, 1, 0, 1, 2, 3, 4, 5, 6]:
        frames.note_picks(slice(0, 8), np.arange(8) == expert, 1)
        if not frames.hold(np.array([expert]), 1)[0]:
            frames.fill(*frames.take(1), expert)
    assert np.flatnonzero(frames.frame_of != ABSENT).tolist() == [0, 1, 6]


def test_commands_report_their_reads(capsys):
    assert main(["bench", str(model_path("qwen3moe")), "-p", "4", "-n", "4", "--memory-budget", "1G", "--json"]) == 0
    out, err = capsys.readouterr()
    assert re.search(r"experts: [0-9.]+% were in memory; [0-9.]+ MB were read", err)
    assert [row["read_bandwidth"] for row in json.loads(out)] == [None, None]


def test_inspect_estimates_a_budget(capsys, monkeypatch):
    monkeypatch.setattr("pymoe.cli.inspect.read_bandwidth", lambda threads: 1e9)

    def estimate(share, *flags):
        size = str(budget("qwen3moe", share))
        assert main(["inspect", str(model_path("qwen3moe")), "--memory-budget", size, *flags]) == 0
        return json.loads(capsys.readouterr().out)["budget"] if flags else capsys.readouterr().out

    half, fewer, whole = estimate(0.5, "--json"), estimate(0.5, "--json", "-lec", "1"), estimate(2, "--json")
    assert half["hit_rate"] == pytest.approx(0.5, abs=0.1)
    assert half["tokens_per_second"] < whole["tokens_per_second"]
    assert half["disk_bytes_per_token"] == pytest.approx(3 * fewer["disk_bytes_per_token"], abs=3)
    assert (whole["hit_rate"], whole["disk_bytes_per_token"]) == (1, 0)
    assert "estimated decode" in estimate(0.5)
