import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pymoe.errors import InputError
from pymoe.text.stops import StopStrings


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("ab", min_size=1, max_size=5), max_size=3), st.lists(st.text("abc", max_size=4)))
def test_the_text_ends_at_the_first_complete_stop_however_it_is_cut(stops, pieces):
    text = "".join(pieces)
    ends = [(end, end - len(stop)) for end in range(len(text) + 1) for stop in stops if text[:end].endswith(stop)]
    stream = StopStrings(stops)
    assert "".join(map(stream.push, pieces)) + stream.flush() == (text[: min(ends)[1]] if ends else text)
    assert stream.stopped == (text[min(ends)[1] : min(ends)[0]] if ends else None)


def test_only_what_could_begin_a_stop_is_held():
    stream = StopStrings("END")
    assert [stream.push(text) for text in ["a E", "N", "Z E"]] + [stream.flush()] == ["a ", "", "ENZ ", "E"]


def test_no_stop_and_an_empty_one_stop_nothing():
    assert StopStrings(None).push("a") == StopStrings([""]).push("a") == "a"


@pytest.mark.parametrize("stops", [3, ["a", None], b"a"])
def test_stops_must_be_strings(stops):
    with pytest.raises(InputError, match="expected strings"):
        StopStrings(stops)
