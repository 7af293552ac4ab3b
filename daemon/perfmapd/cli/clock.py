"""A recording's times, by the reader's wall clock."""

from datetime import datetime

from perfmapd.cli.table import Row
from perfmapd.times import SECOND


def wall_clock(status: Row, time_ns: int | None, digits: int = 3) -> str | None:
    """With the date only if that is not today."""
    if time_ns is None:
        return None
    seconds, ns = divmod(time_ns + status["wall_offset_ns"], SECOND)
    moment = datetime.fromtimestamp(seconds)
    day = "" if moment.date() == datetime.now().date() else f"{moment:%Y-%m-%d}T"
    return f"{day}{moment:%H:%M:%S}." + f"{ns:09}"[:digits]
