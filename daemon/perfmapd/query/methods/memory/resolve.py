"""Answers `resolve`: what an address meant at a time, or why it has no name."""

from collections.abc import Iterator

from perfmapd.query.addresses import parse_address
from perfmapd.query.context import Context
from perfmapd.query.instant import EndedError, find_instant
from perfmapd.query.makers.map_stacks import Maker, rows_of, why_not_recorded
from perfmapd.query.makers.space_history import SpaceHistory
from perfmapd.query.memory.meanings import Meaning, meanings
from perfmapd.query.memory.regions import object_fields
from perfmapd.query.rows.frames import LineFields
from perfmapd.query.rows.maps import ResolutionRow
from perfmapd.query.symbolize.names import Name


def resolve(
    context: Context, pid: int, addresses: list[str], at: str | None = None, lines: bool = False
) -> Iterator[ResolutionRow]:
    numbers = list(map(parse_address, addresses))
    try:
        instant = find_instant(context, pid, at)
    except EndedError as error:
        name = Name(None, reason=f"the process {error.how} {error.since} earlier")
        found = [Meaning(False, name)] * len(numbers)
        makers = {}
        # An import may lack the fork of a later process with this pid.
        is_exact = error.has_exited and context.latest.summary.setup.unmap_source != "none"
    else:
        found = meanings(context, instant, numbers, lines)
        times = [meaning.born_ns for meaning in found]
        times += [meaning.removal.time_ns for meaning in found if meaning.removal]
        makers = SpaceHistory(context, instant).makers(times, lines)
        setup = instant.segment.summary.setup
        if not setup.has_map_stacks:
            context.notes.append(why_not_recorded(setup))
        is_exact = instant.is_exact
    for address, meaning in zip(numbers, found, strict=True):
        yield _row(address, meaning, makers, is_exact, lines)


def _row(
    address: int, meaning: Meaning, makers: dict[int, Maker], exact: bool, lines: bool
) -> ResolutionRow:
    is_mapped, _, region, variable, born_ns, removal = meaning
    name = meaning.best_name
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
        "mapped_by": rows_of(makers.get(born_ns)),
        "unmapped_by": rows_of(makers.get(removal.time_ns)) if removal else None,
        "unmapped_ns": removal.time_ns if removal else None,
        "reason": name.reason,
        "exact": exact,
        **source_lines,
    }
