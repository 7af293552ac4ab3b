"""Durations mean what they mean to systemd, and times of day heed daylight saving."""

import time as clocks
from datetime import UTC, datetime, time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfmapd import config
from perfmapd.errors import UsageError
from perfmapd.times import (
    SECOND,
    Ago,
    Mono,
    date_of_clock,
    format_duration,
    parse_duration,
    parse_time,
    wall_ns_of,
)

DAY = 86400
SECONDS = {"ms": 0.001, "s": 1, "m": 60, "minutes": 60, "hr": 3600, "H": 3600, "d": DAY}
SECONDS |= {"w": 7 * DAY, "months": 30.4375 * DAY, "y": 365.25 * DAY}


def load(tmp_path, text):
    (path := tmp_path / "config.toml").write_text(text)
    return config.load({}, [], path)


def test_a_capital_m_is_months_wherever_a_duration_is_read(tmp_path):
    three_months = round(3 * SECONDS["months"]) * SECOND
    settings = load(tmp_path, 'max_age = "3M"\nduration = "3 M"')
    assert settings.max_age == settings.duration == three_months
    assert parse_time("-3M") == Ago(three_months)
    assert parse_duration("1y3M2d") == parse_duration("15months 48h")


@pytest.mark.parametrize("text", ["1h30M", "1H30M", "5M30s", "1d5M", "1M2D"])
def test_an_m_that_may_be_meant_for_minutes_is_refused(tmp_path, text):
    with pytest.raises(UsageError, match="Write min or months"):
        load(tmp_path, f'max_age = "{text}"')
    with pytest.raises(UsageError, match="Write min or months"):
        parse_time(f"-{text}")


@given(st.lists(st.tuples(st.integers(0, 50), st.sampled_from([*SECONDS])), min_size=1, max_size=4))
def test_a_duration_is_the_sum_of_its_parts(parts):
    text = " ".join(f"{number}{unit}" for number, unit in parts)
    assert parse_duration(text) == sum(n * round(SECONDS[unit] * SECOND) for n, unit in parts)


@given(st.text("0123456789. -MmsHhdyµe", max_size=12))
def test_any_duration_is_read_or_refused_with_a_cure(text):
    try:
        assert 0 <= parse_duration(text) < 2**63
    except ValueError as error:
        assert str(error).startswith("write ")  # noqa: PT017


@pytest.mark.parametrize("line", ["binary_quota = 4", f'max_size = "{"9" * 400}G"'])
def test_a_size_that_cannot_be_meant_is_refused(tmp_path, line):
    with pytest.raises(UsageError, match="Write a size"):
        load(tmp_path, line)


@pytest.fixture
def _in_berlin(monkeypatch):
    """In 2026 its clocks go from 02:00 to 03:00 on 29 March, and back on 25 October."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        clocks.tzset()
        yield
    clocks.tzset()


def dated(clock, start, end):
    span = (wall_ns_of(datetime.fromisoformat(stamp)) for stamp in (start, end))
    return date_of_clock(time.fromisoformat(clock), *span).isoformat(timespec="minutes")


@pytest.mark.usefixtures("_in_berlin")
def test_a_time_of_day_has_the_offset_of_its_own_moment():
    assert dated("01:10", "2026-03-28T20:00Z", "2026-03-29T09:00Z") == "2026-03-29T01:10+01:00"
    assert dated("03:10", "2026-03-28T20:00Z", "2026-03-29T09:00Z") == "2026-03-29T03:10+02:00"


@pytest.mark.usefixtures("_in_berlin")
def test_a_time_of_day_that_came_twice_is_the_later_that_was_recorded():
    assert dated("02:30", "2026-10-24T20:00Z", "2026-10-25T09:00Z") == "2026-10-25T02:30+01:00"
    assert dated("02:30", "2026-10-24T20:00Z", "2026-10-25T01:00Z") == "2026-10-25T02:30+02:00"


@pytest.mark.usefixtures("_in_berlin")
def test_a_time_that_daylight_saving_makes_unclear_is_refused():
    with pytest.raises(UsageError, match="skipped"):
        dated("02:30", "2026-03-28T20:00Z", "2026-03-29T09:00Z")
    with pytest.raises(UsageError, match=r"02:30:00\+02:00 or .*02:30:00\+01:00"):
        parse_time("2026-10-25T02:30")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30s", 30), ("30", 30), ("1.5m", 90), ("1h30m", 5400), ("250ms", 0.25), ("2 min", 120)],
)
def test_durations_are_read_in_each_unit(text, seconds):
    assert parse_duration(text) == seconds * SECOND


def test_durations_are_formatted_for_people():
    assert [format_duration(ns) for ns in (5, 3_040_000, 999_900_000)] == [
        "5 ns",
        "3.04 ms",
        "1000 ms",
    ]


def test_each_form_of_time_is_understood():
    assert parse_time("-5m") == Ago(300 * SECOND)
    assert parse_time("mono:123") == Mono(123)
    assert parse_time("9:05") == time(9, 5)
    assert parse_time("2026-03-01T14:05:00Z") == datetime(2026, 3, 1, 14, 5, tzinfo=UTC)


@given(st.text("0123456789:-+.TZ msonhd", max_size=30) | st.text(max_size=8))
def test_any_time_is_understood_or_refused_with_a_cure(text):
    try:
        assert parse_time(text) is not None
    except UsageError as error:
        assert len(str(error).splitlines()) == 2  # noqa: PT017
