"""Schedules in every form: from Python, the command line, overrides and a GGUF file's metadata."""

import json
import pickle
import shutil

import gguf
import numpy as np
import pytest
from command_line import error_line, json_output, output
from golden_models import MOE_CASES, THRESHOLD, distance, expected, model_path, threshold
from hypothesis import given
from hypothesis import strategies as st

import pymoe
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import PendingTensor, rewrite
from pymoe.schedules.syntax import format_counts, parse_counts

# A dense block, and then three with 3 of 8 experts.
MODEL, KEY = model_path("deepseek2"), "deepseek2.expert_used_count"
IDS = list(range(40, 52))

FORMS = {
    "2": [0, 2, 2, 2],
    " 0 ": [0, 0, 0, 0],
    "8,": [0, 8, 8, 8],
    "0,1,2,8": [0, 1, 2, 8],
    "99, 1 ,2,\n4,": [0, 1, 2, 4],
    "2:1": [0, 3, 1, 3],
    "0-1:5,3:0": [0, 5, 3, 0],
    " 3 : 2 , 1 - 2 : 4 , ": [0, 4, 4, 2],
}
MISTAKES = {
    "1-2:1,2-3:2": "overlap at layer 2",
    "1:1,1:1": "overlap at layer 1",
    "2-4:1": "names layer 4",
    "3-1:2": "runs backwards",
    "1,2,3": "has 3 entries",
    "1,2,3,4,5": "has 5 entries",
    "9": "cannot run 9 experts; expected 0 to 8",
    "-1": "cannot run -1 experts",
    "2:9": "layer 2 cannot run 9",
    "0:2": "only layers without experts",
    "": "cannot read",
    "1,,2,3": "cannot read",
    "2,1:3": "cannot read",
    "2.5": "cannot read",
    "٣": "cannot read",
    "absent.json": "no schedule file",
}


@pytest.fixture(scope="module")
def model():
    return pymoe.load(MODEL, threads=1)


def copy_with(tmp_path, counts):
    rewrite(ModelFile(MODEL), path := tmp_path / "copy.gguf", {KEY: counts})
    return path


@pytest.mark.parametrize(("text", "counts"), FORMS.items())
def test_each_written_form(model, text, counts):
    assert pymoe.load(MODEL, text).schedule == counts
    assert model.session(text).schedule == counts
    assert json_output("inspect", MODEL, "--expert-layers", text)["schedule"] == counts


@pytest.mark.parametrize("flag", ["--expert-layers", "--layer-expert-count", "-lec"])
def test_each_spelling_of_the_flag(flag):
    assert json_output("run", MODEL, "-p", "a", "-n", 1, flag, "1:1")["schedule"] == [0, 1, 3, 3]


@pytest.mark.parametrize("given", [[0, 1, 2, 3], (7, 1, 2, 3), range(4), np.arange(4, dtype=np.uint8), [*np.arange(4)]])
def test_python_sequences(model, given):
    assert model.make_schedule(given) == [0, 1, 2, 3]


@pytest.mark.parametrize(("text", "message"), MISTAKES.items())
def test_written_mistakes(model, text, message):
    with pytest.raises(pymoe.ScheduleError, match=message):
        model.logits(IDS, text)
    assert message in error_line("inspect", MODEL, f"--expert-layers={text}")


@pytest.mark.parametrize("given", [True, 2.0, [], [0, 1, 2, 3.0], [[1] * 4], b"abcd", bytearray(4), {1: 2}, 1 << 70])
def test_python_values_that_are_no_schedule(model, given):
    with pytest.raises(pymoe.ScheduleError):
        model.make_schedule(given)


def test_a_dense_model_takes_no_counts():
    assert pymoe.load(model_path("llama"), 0).schedule == [0, 0, 0]
    with pytest.raises(pymoe.ScheduleError, match="no experts"):
        pymoe.load(model_path("llama"), 2)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"])
def test_a_gguf_array_of_any_integer_type(model, dtype, tmp_path):
    stored = pymoe.load(copy_with(tmp_path, np.array([0, 1, 0, 5], dtype)))
    assert stored.schedule == [0, 1, 0, 5]
    assert np.array_equal(stored.logits(IDS), model.logits(IDS, model.make_schedule([0, 1, 0, 5], rescale=False)))


@pytest.mark.parametrize("counts", [[1, 2, 3], [0, 1, 2, 9], [0, 1, 2, -1], [0, 1, 2, 2.5], "three"])
def test_a_bad_array_in_a_file_or_an_override(counts, tmp_path):
    with pytest.raises(pymoe.ModelError, match=KEY):
        pymoe.load(copy_with(tmp_path, counts))
    with pytest.raises(pymoe.PymoeError):
        pymoe.load(MODEL, override_kv={KEY: counts})


@pytest.mark.parametrize(("value", "counts"), [(5, [0, 5, 5, 5]), (0, [0] * 4), ([4, 1, 0, 8], [0, 1, 0, 8])])
def test_overrides(model, value, counts):
    assert np.array_equal(pymoe.load(MODEL, override_kv={KEY: value}).logits(IDS), model.logits(IDS, counts))
    text = ",".join(map(str, np.ravel(value)))
    assert json_output("inspect", MODEL, "--override-kv", f"{KEY}=int:{text}")["schedule"] == counts


def test_an_argument_beats_an_override_which_beats_the_file(tmp_path):
    path, override = copy_with(tmp_path, [0, 1, 2, 3]), f"--override-kv={KEY}=int:0,4,5,6"
    for flags, counts in [
        (["-lec", "1:7"], [0, 7, 2, 3]),
        ([override], [0, 4, 5, 6]),
        ([override, "-lec", 8], [0, 8, 8, 8]),
        ([override, "-lec", "1:7"], [0, 7, 5, 6]),
    ]:
        assert json_output("inspect", path, *flags)["schedule"] == counts


def test_a_call_s_schedule_beats_the_model_s_and_leaves_it_alone(model):
    other = pymoe.load(MODEL, 1)
    assert np.array_equal(other.logits(IDS, 3), model.logits(IDS))
    assert np.array_equal(other.logits(IDS), model.logits(IDS, 1))
    other.schedule = "2:5"
    assert np.array_equal(other.logits(IDS), model.logits(IDS, [0, 3, 5, 3]))


def test_no_experts_is_as_experts_that_give_nothing(model, tmp_path):
    file = ModelFile(MODEL)
    silent = {
        name: PendingTensor(tensor.format, tensor.shape, lambda tensor=tensor: [np.zeros_like(tensor.data)])
        for name, tensor in file.tensors.items()
        if "ffn_down_exps" in name
    }
    rewrite(file, path := tmp_path / "silent.gguf", tensors=silent)
    assert np.array_equal(model.logits(IDS, 0), pymoe.load(path).logits(IDS))
    assert distance(model.logits(IDS, 0), model.logits(IDS)) > THRESHOLD


def test_more_experts_than_were_trained(model, tmp_path):
    assert np.array_equal(
        model.logits(IDS, model.make_schedule(8, rescale=False)), pymoe.load(copy_with(tmp_path, 8)).logits(IDS)
    )
    assert distance(model.logits(IDS, 8), model.logits(IDS)) > THRESHOLD


def test_what_is_changed_by_hand_is_rescaled(model):
    for counts in 1, 8, "1:2", [0, 3, 3, 1], np.array([0, 1, 2, 3]):
        schedule = model.make_schedule(counts)
        assert schedule == model.make_schedule(counts, rescale=True) != model.make_schedule(counts, rescale=False)
    assert model.make_schedule(floor=0.2).rescale and not model.make_schedule(floor=0.2, rescale=False).rescale
    assert pymoe.load(MODEL, 1).schedule.rescale and pymoe.load(MODEL, override_kv={KEY: 1}).schedule.rescale
    assert model.make_schedule(3) == model.make_schedule(floor=0) == model.file_schedule


@pytest.mark.parametrize("unsaid", [{}, {"expert_rescale": None}, {"expert_rescale": False}])
def test_what_was_stored_as_plain_top_k_stays_so(model, unsaid, tmp_path):
    plain = model.make_schedule(1, rescale=False)
    (path := tmp_path / "s.json").write_text(json.dumps({"version": 1, "expert_layers": list(plain)} | unsaid))
    output("schedule", MODEL, path, "-o", tmp_path / "out.gguf")
    assert (
        model.make_schedule(path) == model.make_schedule(plain) == pymoe.load(tmp_path / "out.gguf").schedule == plain
    )
    assert not model.make_schedule(path, floor=0.1).rescale and model.make_schedule(path, rescale=True).rescale


def test_a_count_or_floor_for_all_layers_leaves_those_that_route_by_token_id():
    model = pymoe.load(model_path("deepseek4"), threads=1)
    schedule = model.make_schedule(1, floor=0.1)
    assert schedule == [2, 1, 1] and schedule.floors == {1: 0.1, 2: 0.1} and schedule.rescale
    changed, trained = (model.tap(IDS, "blk.0.routed", each)["blk.0.routed"] for each in (schedule, None))
    assert np.array_equal(changed, trained)
    with pytest.raises(pymoe.ScheduleError, match="table of token ids"):
        model.make_schedule("0:1")


def test_a_schedule_file_brings_its_floors_and_rescaling(model, tmp_path):
    schedule = model.make_schedule("1:2", rescale=True, floor={2: 0.2})
    schedule.save(path := tmp_path / "tuned.json")
    assert model.make_schedule(path) == pymoe.load(MODEL, str(path)).schedule == schedule
    assert schedule == pickle.loads(pickle.dumps(schedule)) != model.make_schedule("1:2")
    output("schedule", MODEL, path, "-o", tmp_path / "out.gguf")
    assert np.array_equal(pymoe.load(tmp_path / "out.gguf").logits(IDS), model.logits(IDS, schedule))
    assert "made for another model" in error_line("inspect", model_path("granitemoe"), "-lec", path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "has version 3"),
        ({"expert_layers": "4"}, "lacks the list"),
        ({"expert_floor": [0, 2, 0, 0]}, "expert_floor of layer 1"),
        ({"expert_rescale": "yes"}, "expert_rescale"),
    ],
)
def test_a_damaged_schedule_file(model, change, message, tmp_path):
    (path := tmp_path / "tuned.json").write_text(json.dumps({"version": 1, "expert_layers": [0, 1, 1, 1]} | change))
    with pytest.raises(pymoe.ScheduleError, match=message):
        model.make_schedule(path)


@pytest.mark.parametrize("case", MOE_CASES)
def test_a_scheduled_copy_gives_the_reference_s_logits(case, tmp_path):
    wanted = expected(case)
    counts, path = ",".join(map(str, wanted["schedule"])), tmp_path / "out.gguf"
    output("schedule", model_path(case), counts, "--no-expert-rescale", "-o", path)
    copy = pymoe.load(path, threads=1)
    assert copy.schedule == wanted["schedule"].tolist()
    assert distance(copy.logits(wanted["tokens"]), wanted["schedule_logits"]) <= threshold(case)


def test_a_model_can_be_scheduled_in_place_again_and_again(model, tmp_path):
    path = shutil.copy(MODEL, tmp_path)
    output("schedule", path, 1, "-o", path)
    assert np.array_equal(pymoe.load(path).logits(IDS), model.logits(IDS, model.make_schedule(1, rescale=True)))
    output("schedule", path, "2:5", "-o", path)
    assert pymoe.load(path).schedule == model.make_schedule([0, 1, 5, 1])
    assert json_output("inspect", path)["trained_schedule"] == [0, 3, 3, 3]
    before, after = gguf.GGUFReader(MODEL), gguf.GGUFReader(path)
    assert after.fields[KEY].contents() == [3, 1, 5, 1]
    assert all(np.array_equal(a.data, b.data) for a, b in zip(before.tensors, after.tensors, strict=True))


def test_draft_blocks_get_an_entry_in_the_copy(tmp_path):
    rewrite(ModelFile(MODEL), path := tmp_path / "draft.gguf", {"deepseek2.nextn_predict_layers": 1})
    for spec in "0,1,2", "0,1,2,7":
        output("schedule", path, spec, "-o", path)
        assert ModelFile(path).metadata[KEY].tolist() == [3, 1, 2, 3] and pymoe.load(path).schedule == [0, 1, 2]


def test_a_dense_model_is_not_copied(tmp_path):
    assert "no experts" in error_line("schedule", model_path("llama"), 0, "-o", tmp_path / "out.gguf")


@given(st.lists(st.none() | st.integers(0, 3), min_size=1, max_size=30))
def test_written_counts_read_back(entries):
    layers = [layer for layer, count in enumerate(entries) if count is not None]
    read = parse_counts(format_counts(entries, layers), [99] * len(entries), layers)
    assert [read if isinstance(read, int) else read[layer] for layer in layers] == [entries[n] for n in layers]


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 3), st.integers(0, 9)), min_size=1, max_size=4), st.data())
def test_ranges_set_their_layers_or_are_refused(ranges, data):
    space = data.draw(st.sampled_from(["", " ", "\t "]))
    text = f"{space},".join(f"{first}{space}-{first + more}:{space}{count}" for first, more, count in ranges)
    named = [(layer, count) for first, more, count in ranges for layer in range(first, first + more + 1)]
    if len(dict(named)) == len(named) and max(dict(named)) < 12:
        assert parse_counts(text, [99] * 12, range(12)) == [dict(named).get(layer, 99) for layer in range(12)]
    else:
        with pytest.raises(pymoe.ScheduleError):
            parse_counts(text, [99] * 12, range(12))


@given(st.text("0123456789,:- ", max_size=12) | st.text(max_size=12))
def test_any_text_gives_a_valid_schedule_or_one_line(model, text):
    try:
        schedule = model.make_schedule(text)
    except pymoe.ScheduleError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert len(schedule) == 4 and schedule[0] == 0 and all(0 <= count <= 8 for count in schedule)
