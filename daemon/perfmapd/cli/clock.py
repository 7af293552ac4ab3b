"""Formats a recording's times by the reader's wall clock."""

from datetime import datetime

from perfmapd.times import SECOND


def wall_clock(wall_ns: int | None, digits: int = 3) -> str | None:
    """Formats a time of day, with the date only if that is not today."""
    if wall_ns is None:
        return None
    seconds, ns = divmod(wall_ns, SECOND)
    moment = datetime.fromtimestamp(seconds)
    day = "" if moment.date() == datetime.now().date() else f"{moment:%Y-%m-%d}T"
    return f"{day}{moment:%H:%M:%S}." + f"{ns:09}"[:digits]
