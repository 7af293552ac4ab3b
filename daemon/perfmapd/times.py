"""Parses and formats TIMEs and durations, as people write them."""

import re
from datetime import datetime, time, timedelta
from typing import NamedTuple

from perfmapd.errors import UsageError

SECOND = 1_000_000_000
_MINUTE, _HOUR, _DAY = 60 * SECOND, 3600 * SECOND, 86400 * SECOND
_YEAR = _DAY * 1461 // 4
_MONTH = _YEAR // 12
# Those of systemd.time(7).
_UNITS = {
    name: ns
    for names, ns in (
        ("ns nsec", 1),
        ("us usec \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s", 1000),
        ("ms msec", 1_000_000),
        ("s sec second seconds", SECOND),
        ("m min minute minutes", _MINUTE),
        ("h hr hour hours", _HOUR),
        ("d day days", _DAY),
        ("w week weeks", 7 * _DAY),
        ("M month months", _MONTH),
        ("y year years", _YEAR),
    )
    for name in names.split()
}
_PART = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*([^\W\d_]+)\s*")
_CLOCK = re.compile(r"\d{1,2}:\d\d.*")
_LATEST = 2**63 - 2


class Ago(NamedTuple):
    """A TIME that counts back from now, or from the end of a finished recording."""

    ns: int


class Mono(NamedTuple):
    """A TIME by CLOCK_MONOTONIC."""

    ns: int


Time = Ago | Mono | datetime | time


class _AmbiguousError(ValueError):
    """The text could mean two things. The message says what to write instead."""


def parse_duration(text: str) -> int:
    """Reads a duration as systemd does, in nanoseconds. Raises ValueError.

    A bare number is seconds. A unit may be in capitals too, but `M` is months and `m` minutes.
    """
    from decimal import Decimal  # it would add two milliseconds to the start of every command

    text = text.strip()
    text += "s" if re.fullmatch(r"[0-9.]+", text) else ""
    parts = _PART.findall(text)
    units = [unit if unit in _UNITS else unit.lower() for _, unit in parts]
    if not parts or _PART.sub("", text) or any(unit not in _UNITS for unit in units):
        raise ValueError("write a duration such as 30s, 250ms, 5min, 1h30min, 7d or 3months")
    if "M" in units and _may_mean_minutes([unit for _, unit in parts]):
        raise _AmbiguousError("write min or months, since M could mean either here")
    numbers = (Decimal(number) for number, _ in parts)
    return min(
        sum(round(n * _UNITS[unit]) for n, unit in zip(numbers, units, strict=True)), _LATEST
    )


def _may_mean_minutes(units: list[str]) -> bool:
    """Says whether an M may stand for minutes, as in `1h30M`, `5M30s` and `1M2D`."""
    return any(_UNITS.get(unit, 0) < _DAY for unit in units) or any(
        _UNITS[unit] < _MONTH for unit in units[: units.index("M")]
    )


def parse_time(text: str) -> Time:
    """Parses a TIME. A stamp or clock time with no zone is in the local one."""
    text = text.strip()
    try:
        if text == "now":
            return Ago(0)
        if text.startswith("-"):
            return Ago(parse_duration(text[1:]))
        if re.fullmatch(r"mono:\d{1,19}", text, re.ASCII):
            return Mono(min(int(text[5:]), _LATEST))
        if _CLOCK.fullmatch(text):
            return time.fromisoformat(text if text[2] == ":" else "0" + text)
        stamp = datetime.fromisoformat(text)
        return stamp if stamp.tzinfo else _in_local_zone(stamp)
    except _AmbiguousError as error:
        cure = str(error)
        raise UsageError(f"{text!r} is ambiguous.\n{cure[0].upper()}{cure[1:]}.") from None
    except (ValueError, OverflowError, OSError):
        raise UsageError(
            f"{text!r} is not a time.\n"
            "Write -5m, 14:05, an ISO 8601 stamp such as 2026-03-01T14:05:00Z, or mono:NANOSECONDS."
        ) from None


def _readings(stamp: datetime) -> list[datetime]:
    """Lists what a stamp may mean, in order: two times if daylight saving repeats or skips it."""
    if stamp.tzinfo:
        return [stamp]
    return sorted({stamp.replace(fold=fold).astimezone() for fold in (0, 1)})


def _in_local_zone(stamp: datetime) -> datetime:
    if len(readings := _readings(stamp)) > 1:
        choices = " or ".join(reading.isoformat() for reading in readings)
        raise _AmbiguousError(f"daylight saving changes the clock then, so write {choices}")
    return readings[0]


def wall_ns_of(stamp: datetime) -> int:
    return round(stamp.timestamp() * 1e6) * 1000


def date_of_clock(clock: time, start_ns: int, end_ns: int) -> datetime:
    """Finds when the clock last showed this between two wall times, or else the nearest such."""
    last_day = datetime.fromtimestamp(end_ns / SECOND, clock.tzinfo).date()
    stamps = (datetime.combine(last_day + timedelta(days), clock) for days in (1, 0, -1))
    latest_first = (reading for stamp in stamps for reading in reversed(_readings(stamp)))
    found = min(
        latest_first, key=lambda s: max(start_ns - wall_ns_of(s), wall_ns_of(s) - end_ns, 0)
    )
    if found.time() != clock.replace(tzinfo=None):
        raise UsageError(
            f"the clock did not show {clock} on {found.date()}: daylight saving skipped it.\n"
            "Give a time before or after the change, or an ISO 8601 stamp with its offset."
        )
    return found


def format_duration(ns: int) -> str:
    for unit in ("d", "h", "min", "s", "ms", "\N{MICRO SIGN}s"):
        if ns >= _UNITS[unit]:
            return f"{float(f'{ns / _UNITS[unit]:.3g}'):g} {unit}"
    return f"{ns} ns"


def format_stamp(wall_ns: int) -> str:
    """Formats a wall time as a TIME, in the local zone."""
    return datetime.fromtimestamp(wall_ns / SECOND).astimezone().isoformat(timespec="milliseconds")
