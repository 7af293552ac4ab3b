"""TIMEs and durations, as people write them."""

import re
from datetime import datetime, time
from typing import NamedTuple

from perfmapd.errors import UsageError

SECOND = 1_000_000_000
_UNITS = {
    "ns": 1, "us": 1000, "ms": 1_000_000, "s": SECOND, "sec": SECOND, "m": 60 * SECOND,
    "min": 60 * SECOND, "h": 3600 * SECOND, "d": 86400 * SECOND, "w": 7 * 86400 * SECOND,
}  # fmt: skip
_UNITS |= {word + end: _UNITS[word[0]] for word in ("hour", "day", "week") for end in ("", "s")}
_PART = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*([a-z]+)\s*")
_CLOCK = re.compile(r"\d{1,2}:\d\d.*")
_LATEST = 2**63 - 2


class Ago(NamedTuple):
    ns: int


class Mono(NamedTuple):
    ns: int


Time = Ago | Mono | datetime | time


def parse_duration(text: str) -> int:
    """Nanoseconds. A bare number is seconds. Raises ValueError."""
    text = text.strip().lower()
    text += "s" if re.fullmatch(r"[\d.]+", text) else ""
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in _UNITS for _, unit in parts):
        raise ValueError("write a duration such as 30s, 5m, 1h30m or 250ms")
    return min(sum(round(float(number) * _UNITS[unit]) for number, unit in parts), _LATEST)


def parse_time(text: str) -> Time:
    """A stamp or clock time with no zone is in the local one."""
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
        return stamp if stamp.tzinfo else stamp.astimezone()
    except (ValueError, OverflowError, OSError):
        raise UsageError(
            f"{text!r} is not a time.\n"
            "Write -5m, 14:05, an ISO 8601 stamp such as 2026-03-01T14:05:00Z, or mono:NANOSECONDS."
        ) from None


def with_zone(text: str) -> str:
    """The same TIME, in words that mean the same to a process in another time zone."""
    moment = parse_time(text)
    if isinstance(moment, time) and not moment.tzinfo:
        moment = moment.replace(tzinfo=datetime.now().astimezone().tzinfo)
    return moment.isoformat() if isinstance(moment, time | datetime) else text


def spell_duration(ns: int) -> str:
    for unit, name in (("h", "h"), ("min", "min"), ("s", "s"), ("ms", "ms"), ("us", "µs")):
        if ns >= _UNITS[unit]:
            return f"{float(f'{ns / _UNITS[unit]:.3g}'):g} {name}"
    return f"{ns} ns"


def spell_stamp(wall_ns: int) -> str:
    """As a TIME, in the local zone."""
    return datetime.fromtimestamp(wall_ns / SECOND).astimezone().isoformat(timespec="milliseconds")
