"""What addresses meant at an instant: their names and objects, or what had become of them."""

from typing import NamedTuple

from perfmapd.model.changes import REMOVALS, Change
from perfmapd.model.frames import is_kernel_address
from perfmapd.query.context import Context
from perfmapd.query.instant import Instant
from perfmapd.query.memory.regions import Region, Regions
from perfmapd.query.memory.reverse_lookup import ReverseLookup
from perfmapd.query.symbolize.names import Name
from perfmapd.query.symbolize.naming import Namer


class Meaning(NamedTuple):
    """What is known of one address."""

    is_mapped: bool
    name: Name
    region: Region | None = None
    variable: Name | None = None
    born_ns: int = 0  # when its memory was mapped, or else the last memory that it had
    removal: Change | None = None  # the change that unmapped that last memory

    @property
    def best_name(self) -> Name:
        """The name of its code, or else of its global variable."""
        if self.variable and self.variable.symbol and not self.name.symbol:
            return Name(self.name.path, self.variable.symbol, self.variable.source)
        return self.name


def meanings(
    context: Context, instant: Instant, addresses: list[int], lines: bool
) -> list[Meaning]:
    namer, lookup = Namer(context, instant.segment, lines), ReverseLookup(instant)
    regions = Regions(context, instant.segment, namer)
    found = []
    for at, region in zip(addresses, regions.of_instant(instant, lookup, addresses), strict=True):
        meaning = _find(namer, instant, lookup, at)
        found.append(meaning._replace(region=region, variable=regions.variable(region, at)))
    namer.resolve_pending()
    return found


def _find(namer: Namer, instant: Instant, lookup: ReverseLookup, address: int) -> Meaning:
    timeline, time_ns = instant.timeline, instant.time_ns
    if life := timeline.holder(address, time_ns):
        name = namer.of_mapped(timeline, life, address, namer.as_of_query(timeline, life, time_ns))
        origin = lookup.origin(address)
        return Meaning(True, name, born_ns=origin.born_ns if origin else 0)
    if is_kernel_address(address):
        name = namer.kernel.name(address, time_ns)
        return Meaning(bool(name.symbol), name if name.symbol else Name(None, reason=name.reason))
    removal = lookup.latest(address, REMOVALS)
    name = Name(None, reason=lookup.why_unmapped(address, removal))
    origin = lookup.origin_at(address, removal.time_ns - 1) if removal else None
    return Meaning(False, name, born_ns=origin.born_ns if origin else 0, removal=removal)
