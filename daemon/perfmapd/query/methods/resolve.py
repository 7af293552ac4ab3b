"""Answers `resolve`: what an address meant at a time, or why it has no name."""

from collections.abc import Iterator
from typing import NamedTuple

from perfmapd.model.frames import is_kernel_address
from perfmapd.query.addresses import parse_address
from perfmapd.query.context import Context
from perfmapd.query.instant import EndedError, Instant, find_instant
from perfmapd.query.memory.regions import Region, Regions, object_fields
from perfmapd.query.memory.reverse_lookup import ReverseLookup
from perfmapd.query.rows import LineFields, ResolutionRow
from perfmapd.query.symbolize.names import Name
from perfmapd.query.symbolize.naming import Namer


class _Resolution(NamedTuple):
    is_mapped: bool
    name: Name
    region: Region | None = None
    variable: Name | None = None


def resolve(
    context: Context, pid: int, addresses: list[str], at: str | None = None, lines: bool = False
) -> Iterator[ResolutionRow]:
    numbers = list(map(parse_address, addresses))
    try:
        instant = find_instant(context, pid, at)
    except EndedError as error:
        name = Name(None, reason=f"the process {error.how} {error.since} earlier")
        found = [_Resolution(False, name)] * len(numbers)
        # An import may lack the fork of a later process with this pid.
        is_exact = error.has_exited and context.latest.summary.setup.unmap_source != "none"
    else:
        namer, lookup = Namer(context, instant.segment, lines), ReverseLookup(instant)
        regions = Regions(context, instant.segment, namer)
        found = [
            _Resolution(*_find(namer, instant, lookup, at), region, regions.variable(region, at))
            for at, region in zip(
                numbers, regions.of_instant(instant, lookup, numbers), strict=True
            )
        ]
        namer.resolve_pending()
        is_exact = instant.is_exact
    for address, resolution in zip(numbers, found, strict=True):
        yield _row(address, resolution, is_exact, lines)


def _row(address: int, resolution: _Resolution, exact: bool, lines: bool) -> ResolutionRow:
    is_mapped, name, region, variable = resolution
    if variable and variable.symbol and not name.symbol:
        name = Name(name.path, variable.symbol, variable.source)
    source_lines: LineFields = name.source_lines() if lines else {}
    return {
        "address": hex(address),
        "mapped": is_mapped,
        "symbol": name.symbol,
        "source": name.source,
        "backdated": name.is_backdated,
        "path": name.path,
        **object_fields(region, address, variable),
        "mapped_ns": region.mapped_ns if region else None,
        "reason": name.reason,
        "exact": exact,
        **source_lines,
    }


def _find(namer: Namer, instant: Instant, lookup: ReverseLookup, address: int) -> tuple[bool, Name]:
    timeline, time_ns = instant.timeline, instant.time_ns
    if life := timeline.holder(address, time_ns):
        time_ns = namer.as_of_query(timeline, life, time_ns)
        return True, namer.of_mapped(timeline, life, address, time_ns)
    if is_kernel_address(address):
        name = namer.kernel.name(address, time_ns)
        return bool(name.symbol), name if name.symbol else Name(None, reason=name.reason)
    return False, Name(None, reason=lookup.why_unmapped(address))
