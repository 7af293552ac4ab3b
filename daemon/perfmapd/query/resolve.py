"""What an address meant at a time, or why it has no name."""

import re
from collections.abc import Iterator

from perfmapd.errors import UsageError
from perfmapd.maps.mapping import Ending
from perfmapd.query.context import Context, Row
from perfmapd.query.instant import Instant, find_instant
from perfmapd.query.naming import Name, Namer
from perfmapd.times import spell_duration


def resolve(
    context: Context, pid: int, addresses: list[str], at: str | None = None
) -> Iterator[Row]:
    numbers = list(map(_parse_address, addresses))
    instant = find_instant(context, pid, at)
    namer = Namer(context, instant.segment)
    found = [_find(namer, instant, address) for address in numbers]
    namer.settle()
    for address, (mapped, name) in zip(numbers, found, strict=True):
        yield {
            "address": hex(address),
            "mapped": mapped,
            "symbol": name.symbol,
            "source": name.source,
            "path": name.path,
            "object_id": None,
            "object_offset": None,
            "reason": name.reason,
            "exact": instant.is_exact,
        }


def _parse_address(text: str) -> int:
    if not re.fullmatch(r"(0x)?0*[0-9a-f]{1,16}", text, re.IGNORECASE):
        raise UsageError(f"{text!r} is not an address.\nWrite it in hex, such as 0x7f12345678a0.")
    return int(text, 16)


def _find(namer: Namer, instant: Instant, address: int) -> tuple[bool, Name]:
    timeline, time_ns = instant.timeline, instant.time_ns
    if life := timeline.holder(address, time_ns):
        return True, namer.of_mapped(timeline, life, address, time_ns)
    if address >> 63:
        name = namer.of_kernel(address, time_ns)
        return (True, name) if name.symbol else (False, Name(None, reason=name.reason))
    if (life := instant.segment.last_ended(timeline.space, address, time_ns)) is None:
        return False, Name(None, reason="nothing was mapped there")
    how = "found to be unmapped" if life.ending is Ending.CORRECTED else "unmapped"
    return False, Name(None, reason=f"{how} {spell_duration(time_ns - life.died_ns)} earlier")
