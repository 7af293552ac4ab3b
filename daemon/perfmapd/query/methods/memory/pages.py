"""Answers `pages`: the sampled pages, and the physical addresses that each had over time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from perfmapd.errors import PerfmapdError
from perfmapd.model.objects import MemoryObject
from perfmapd.query.access import HIDDEN_PHYSICAL
from perfmapd.query.addresses import parse_address
from perfmapd.query.context import Context
from perfmapd.query.memory.data_samples import PFN_READING, DataSamples, data_samples_of
from perfmapd.query.rows.objects import PageRow
from perfmapd.query.selection import Selection
from perfmapd.store.summary import Summary

_UNRECORDED = "physical addresses were not recorded"


@dataclass(slots=True)
class _Residence:
    """An unbroken run of observations of one page at one physical address."""

    object: MemoryObject
    page: int  # its physical address, or 0 if it is not known
    page_bits: int
    first_ns: int
    last_ns: int
    pids: tuple[int, ...]
    samples: int
    period: int  # the sum of theirs
    first: Summary  # of the segments of those two times
    last: Summary
    earlier: "_Residence | None"

    def holds(self, physical: int) -> bool:
        return _holds(self.page, self.page_bits, self.first.setup.page_size, physical)

    def history(self) -> list["_Residence"]:
        residences = [self]
        while earlier := residences[-1].earlier:
            residences.append(earlier)
        return residences[::-1]


_Pages = dict[tuple[str, int], _Residence]  # the latest residence, by object and offset


def _holds(page: int, page_bits: int, page_size: int, physical: int) -> bool:
    """Says whether a physical page, which may be huge or not known, holds an address."""
    return bool(page) and page ^ physical < max(1 << page_bits, page_size)


def _follow(
    data_samples: DataSamples, pages: _Pages, shows: bool, object_id: str | None, sought: int | None
) -> int:
    """Adds a segment's observations to `pages`. Returns how many samples are in no known object."""
    summary, unplaced = data_samples.part.segment.summary, 0
    mask = -summary.setup.page_size
    for data_sample, region in data_samples.located(with_pfn_readings=shows):
        time_ns, address, page, _, period, pid, _, event, page_bits, _, _ = data_sample
        is_sample = event != PFN_READING
        # A reading of pagemap counts only if the same memory was there throughout.
        sure_ns = time_ns if is_sample else time_ns + period
        if not region or region.until_ns <= sure_ns:
            unplaced += is_sample
            continue
        if object_id and region.object.id != object_id:
            continue
        page = page & mask if shows else 0
        residence = pages.get(key := (region.object.id, address - region.base & mask))
        if residence and residence.page == page:
            residence.first_ns = min(residence.first_ns, sure_ns)
            residence.last_ns = max(residence.last_ns, time_ns)
            residence.samples += is_sample
            residence.period += period * is_sample
            residence.last = summary
            residence.page_bits = page_bits or residence.page_bits
            if pid not in residence.pids:
                residence.pids += (pid,)
        elif residence or (is_sample if sought is None else _holds(page, page_bits, -mask, sought)):
            pages[key] = _Residence(
                object=region.object,
                page=page,
                page_bits=page_bits,
                first_ns=sure_ns,
                last_ns=sure_ns,
                pids=(pid,),
                samples=int(is_sample),
                period=period * is_sample,
                first=summary,
                last=summary,
                earlier=residence,
            )
    return unplaced


def pages(
    context: Context,
    selection: Selection,
    physical: str | None = None,
    object_id: str | None = None,
) -> Iterator[PageRow]:
    sought = None if physical is None else parse_address(physical)
    found: _Pages = {}
    lacks: set[str] = set()  # why each segment has no physical addresses, or "" if it has
    unplaced, shows = 0, context.viewer.sees_physical
    for data_samples in data_samples_of(context, selection):
        if (setup := data_samples.part.segment.summary.setup).data_events:
            lacks.add(_UNRECORDED if not setup.has_physical else "" if shows else HIDDEN_PHYSICAL)
        unplaced += _follow(data_samples, found, shows, object_id, sought)
    if sought is not None and lacks and "" not in lacks:
        raise PerfmapdError(f"{min(lacks)}.\nBoth record and ask with sudo.")
    context.notes += filter(None, lacks)
    if unplaced:
        context.notes.append(f"{unplaced} data samples are in no known object, and are left out")
    if not found and (object_id or sought is not None):
        context.notes.append("no sampled page was seen there. Plain `pages` lists those that were")
    heat = {
        key: sum(residence.period for residence in last.history()) for key, last in found.items()
    }
    for key in sorted(found, key=lambda key: (-heat[key], key)):
        for residence in found[key].history():
            if sought is None or residence.holds(sought):
                yield _row(key[1], residence)


def node_of(physical: int, zones: Sequence[Sequence[int]]) -> int | None:
    """Finds a physical address's NUMA node.

    Interleaved nodes have zones that overlap, and give None.
    """
    nodes = {node for node, start, end in zones if start <= physical < end}
    return nodes.pop() if physical and len(nodes) == 1 else None


def _row(offset: int, residence: _Residence) -> PageRow:
    return {
        "object_id": residence.object.id,
        "object_offset": offset,
        "physical": hex(residence.page) if residence.page else None,
        "first_ns": residence.first_ns,
        "last_ns": residence.last_ns,
        "first_wall_ns": residence.first.wall_ns(residence.first_ns),
        "last_wall_ns": residence.last.wall_ns(residence.last_ns),
        "pids": sorted(residence.pids),
        "samples": residence.samples,
        "period": residence.period,
        "kind": residence.object.kind,
        "name": residence.object.name,
        "page_size": 1 << residence.page_bits if residence.page_bits else None,
        "node": node_of(residence.page, residence.first.setup.zones),
    }
