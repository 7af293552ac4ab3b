"""Sampled pages, and the physical frames that each was seen to have over time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from perfmapd.errors import PerfmapdError
from perfmapd.model.objects import MemoryObject
from perfmapd.query.access import HIDDEN_PHYSICAL
from perfmapd.query.addresses import parse_address
from perfmapd.query.context import Context
from perfmapd.query.memory.data_samples import SIGHTING, DataSamples, data_samples_of
from perfmapd.query.rows import PageRow
from perfmapd.query.selection import Selection
from perfmapd.store.summary import Summary

_UNRECORDED = "physical addresses were not recorded"


@dataclass(slots=True)
class _Stay:
    """An unbroken run of sights of one frame."""

    object: MemoryObject
    frame: int  # 0 if it is not known
    page_bits: int
    first_ns: int
    last_ns: int
    pids: tuple[int, ...]
    samples: int
    period: int  # the sum of theirs
    first: Summary  # of the segments of those two times
    last: Summary
    earlier: "_Stay | None"

    def holds(self, physical: int) -> bool:
        return _holds(self.frame, self.page_bits, self.first.setup.page_size, physical)

    def history(self) -> list["_Stay"]:
        stays = [self]
        while earlier := stays[-1].earlier:
            stays.append(earlier)
        return stays[::-1]


_Pages = dict[tuple[str, int], _Stay]  # the latest stay, by object and offset


def _holds(frame: int, page_bits: int, page_size: int, physical: int) -> bool:
    return bool(frame) and frame ^ physical < max(1 << page_bits, page_size)


def _follow(
    data_samples: DataSamples, pages: _Pages, shows: bool, object_id: str | None, sought: int | None
) -> int:
    """Returns how many samples are in no known object."""
    summary, astray = data_samples.part.segment.summary, 0
    mask = -summary.setup.page_size
    for data_sample, region in data_samples.located(with_pfn_readings=shows):
        time_ns, address, frame, _, period, pid, _, event, page_bits, _, _ = data_sample
        is_sample = event != SIGHTING
        # A look into pagemap counts only if the same memory was there throughout.
        sure_ns = time_ns if is_sample else time_ns + period
        if not region or region.until_ns <= sure_ns:
            astray += is_sample
            continue
        if object_id and region.object.id != object_id:
            continue
        frame = frame & mask if shows else 0
        stay = pages.get(key := (region.object.id, address - region.base & mask))
        if stay and stay.frame == frame:
            stay.first_ns, stay.last_ns = min(stay.first_ns, sure_ns), max(stay.last_ns, time_ns)
            stay.samples += is_sample
            stay.period += period * is_sample
            stay.last = summary
            stay.page_bits = page_bits or stay.page_bits
            if pid not in stay.pids:
                stay.pids += (pid,)
        elif stay or (is_sample if sought is None else _holds(frame, page_bits, -mask, sought)):
            pages[key] = _Stay(
                object=region.object,
                frame=frame,
                page_bits=page_bits,
                first_ns=sure_ns,
                last_ns=sure_ns,
                pids=(pid,),
                samples=int(is_sample),
                period=period * is_sample,
                first=summary,
                last=summary,
                earlier=stay,
            )
    return astray


def pages(
    context: Context,
    selection: Selection,
    physical: str | None = None,
    object_id: str | None = None,
) -> Iterator[PageRow]:
    sought = None if physical is None else parse_address(physical)
    found: _Pages = {}
    lacks, astray, shows = set(), 0, context.viewer.sees_physical
    for data_samples in data_samples_of(context, selection):
        if (setup := data_samples.part.segment.summary.setup).data_events:
            lacks.add(_UNRECORDED if not setup.has_physical else "" if shows else HIDDEN_PHYSICAL)
        astray += _follow(data_samples, found, shows, object_id, sought)
    if sought is not None and lacks and "" not in lacks:
        raise PerfmapdError(f"{min(lacks)}.\nBoth record and ask with sudo.")
    context.notes += filter(None, lacks)
    if astray:
        context.notes.append(f"{astray} data samples are in no known object, and are left out")
    if not found and (object_id or sought is not None):
        context.notes.append("no sampled page was seen there. Plain `pages` lists those that were")
    heat = {key: sum(stay.period for stay in last.history()) for key, last in found.items()}
    for key in sorted(found, key=lambda key: (-heat[key], key)):
        for stay in found[key].history():
            if sought is None or stay.holds(sought):
                yield _row(key[1], stay)


def node_of(physical: int, zones: Sequence[Sequence[int]]) -> int | None:
    """Where nodes are interleaved their zones overlap, and tell nothing."""
    nodes = {node for node, start, end in zones if start <= physical < end}
    return nodes.pop() if physical and len(nodes) == 1 else None


def _row(offset: int, stay: _Stay) -> PageRow:
    return {
        "object_id": stay.object.id,
        "object_offset": offset,
        "physical": hex(stay.frame) if stay.frame else None,
        "first_ns": stay.first_ns,
        "last_ns": stay.last_ns,
        "first_wall_ns": stay.first.wall_ns(stay.first_ns),
        "last_wall_ns": stay.last.wall_ns(stay.last_ns),
        "pids": sorted(stay.pids),
        "samples": stay.samples,
        "period": stay.period,
        "kind": stay.object.kind,
        "name": stay.object.name,
        "page_size": 1 << stay.page_bits if stay.page_bits else None,
        "node": node_of(stay.frame, stay.first.setup.zones),
    }
