import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.model.durations import MAX_DURATION, format_duration, parse_duration
from outrider.model.errors import InputError


def test_forms():
    expected = {
        "90s": 90,
        "1h30m": 5400,
        " 1h 30m ": 5400,
        "7d": 604800,
        "1.5h": 5400,
        "250ms": 0.25,
        "1m500ms": 60.5,
        "0s": 0,
        "01:30:00": 5400,
        "100:00:01": 360001,
        "1-12:00:00": 129600,
    }
    assert {text: parse_duration(text) for text in expected} == expected


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("10", 'no unit; write "10s", "10m" or "10h"'),
        ("10:30", 'ambiguous; write "10m30s" or "10h30m"'),
        ("9999d", "over the limit of 3650d"),
    ],
)
def test_refusals_give_the_fix(text, advice):
    with pytest.raises(InputError, match=advice):
        parse_duration(text)


def test_what_is_no_duration():
    for text in ["", " ", "-5s", "1h30", "30m1h", "1M", "infs", "1e3s", "٣s", "00:61:00", "1-12", "9" * 5000 + "s"]:
        with pytest.raises(InputError, match="is not a duration"):
            parse_duration(text)


def test_formatting():
    expected = {0: "0s", -1: "0s", 0.25: "250ms", 0.9996: "1s", 4.23: "4.2s", 59.7: "1m", 90: "1m30s", 129600: "1d12h"}
    assert {seconds: format_duration(seconds) for seconds in expected} == expected


@given(st.floats(0, MAX_DURATION) | st.floats(0, 100))
def test_what_is_formatted_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, abs=0.5 if seconds > 9.9 else 0.051)


@given(st.text("0123456789dhms:-. ", max_size=12) | st.text(max_size=6))
def test_any_text_gives_seconds_or_a_clear_error(text):
    try:
        seconds = parse_duration(text)
    except InputError:
        return
    assert 0 <= seconds <= MAX_DURATION
