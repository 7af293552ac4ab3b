"""Writes a stack for people to read, leaf first."""

from collections.abc import Iterator
from itertools import groupby

from perfmapd.escapes import printable
from perfmapd.query.rows.frames import FrameRow, PlaceRow

_MOST_LINES = 24


def _where(frame: FrameRow) -> str:
    if frame.get("file"):
        return f"{frame['file']}:{frame['line'] or '?'}"
    return "no code" if frame["path"] is None else frame["path"].rpartition("/")[2] or "[anonymous]"


def _inlined(place: PlaceRow) -> str:
    return f"{place['symbol'] or '?'}  {place['file']}:{place['line'] or '?'} (inlined)"


def _lines(stack: list[FrameRow]) -> Iterator[str]:
    for (is_named, where), group in groupby(stack, lambda f: (bool(f["symbol"]), _where(f))):
        frames = list(group)
        if is_named:
            for frame in frames:
                yield from map(_inlined, frame.get("inlined", ()))
                yield f"{frame['symbol']}  {where}"
        elif len(frames) > 1:
            yield f"({len(frames)} frames)  {where}"
        elif name := frames[0].get("label") or frames[0]["address"]:
            yield f"{name}  {where}"
        else:
            yield where


def stack_lines(stack: list[FrameRow], most: int = _MOST_LINES) -> list[str]:
    """Gives at most so many lines. A run of frames with no name takes one."""
    lines = list(map(printable, _lines(stack)))
    return (
        lines if len(lines) <= most else [*lines[: most - 1], f"and {len(lines) - most + 1} more"]
    )
