"""What an address meant at a time, or why it has no name."""

from collections.abc import Iterator

from perfmapd.maps.mapping import Lifetime
from perfmapd.query.addresses import parse_address
from perfmapd.query.context import Context, Row
from perfmapd.query.instant import EndedError, Instant, find_instant
from perfmapd.query.names import Name
from perfmapd.query.naming import Namer
from perfmapd.query.past import Past

_NO_MEMORY: Row = {"object_id": None, "object_offset": None, "mapped_ns": None}


def resolve(
    context: Context, pid: int, addresses: list[str], at: str | None = None, lines: bool = False
) -> Iterator[Row]:
    numbers = list(map(parse_address, addresses))
    try:
        instant = find_instant(context, pid, at)
    except EndedError as error:
        name = Name(None, reason=f"the process {error.how} {error.since} earlier")
        found, is_exact = [(False, name, _NO_MEMORY)] * len(numbers), error.has_exited
    else:
        namer, past = Namer(context, instant.segment, lines), Past(instant)
        found = [_find(namer, instant, past, address) for address in numbers]
        namer.settle()
        is_exact = instant.is_exact
    for address, (mapped, name, memory) in zip(numbers, found, strict=True):
        row = _row(address, mapped, name, memory, is_exact)
        yield row | name.source_lines() if lines else row


def _row(address: int, mapped: bool, name: Name, memory: Row, exact: bool) -> Row:
    return {
        "address": hex(address),
        "mapped": mapped,
        "symbol": name.symbol,
        "source": name.source,
        "backdated": name.is_backdated,
        "path": name.path,
        **memory,
        "reason": name.reason,
        "exact": exact,
    }


def _find(namer: Namer, instant: Instant, past: Past, address: int) -> tuple[bool, Name, Row]:
    timeline, time_ns = instant.timeline, instant.time_ns
    if life := timeline.holder(address, time_ns):
        name = namer.of_mapped(timeline, life, address, time_ns)
        return True, name, _memory(instant, past, life, address)
    if address >> 63:
        name = namer.kernel.name(address, time_ns)
        return (
            bool(name.symbol),
            name if name.symbol else Name(None, reason=name.reason),
            _NO_MEMORY,
        )
    return False, Name(None, reason=past.why_unmapped(address)), _NO_MEMORY


def _memory(instant: Instant, past: Past, life: Lifetime, address: int) -> Row:
    timeline = instant.timeline
    if timeline.why_distrust(life, instant.time_ns) or not (origin := past.origin(address)):
        return _NO_MEMORY
    if life.mapping.backing.device:
        return _NO_MEMORY | {"mapped_ns": origin.born_ns}
    # A child's copy of private memory is another object.
    space = f"{instant.segment.summary.run}.{timeline.tenancy.space}"
    return {
        "object_id": f"private:{space}:{origin.born_ns}:{origin.first:x}",
        "object_offset": origin.offset,
        "mapped_ns": origin.born_ns,
    }
