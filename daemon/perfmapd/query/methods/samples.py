"""Raw samples, named, in time order."""

from collections.abc import Iterator
from itertools import islice

from perfmapd.native.samples import (
    ENDS_AT_ENTRY,
    ENDS_DEEPER,
    ENDS_FALLBACK,
    ENDS_UNCOPIED,
    ENDS_UNKNOWN,
    DataAccess,
    Sample,
)
from perfmapd.query.access import HIDDEN_PHYSICAL
from perfmapd.query.context import Context, Row
from perfmapd.query.memory.data_sources import format_data_source
from perfmapd.query.memory.regions import Region, Regions, object_fields
from perfmapd.query.processes import Process
from perfmapd.query.selection import Part, Selection
from perfmapd.query.symbolize.kernel_names import HIDDEN
from perfmapd.query.symbolize.names import Name
from perfmapd.query.symbolize.naming import Frame, Namer

_BATCH = 2000
_ENDINGS = {
    ENDS_AT_ENTRY: (False, None),
    ENDS_DEEPER: (True, "too_deep"),
    ENDS_UNCOPIED: (True, "not_copied"),
    ENDS_UNKNOWN: (True, "no_rule"),
    ENDS_FALLBACK: (True, "frame_pointers"),
}


def samples(context: Context, selection: Selection, lines: bool = False) -> Iterator[Row]:
    viewer = context.viewer
    for part in selection.parts(context):
        has_physical = part.data_events and part.segment.summary.setup.has_physical
        if has_physical and not viewer.sees_physical:
            context.notes.append(HIDDEN_PHYSICAL)
        namer, taken = Namer(context, part.segment, lines), part.samples()
        regions = Regions(context, part.segment, namer)
        while batch := [
            (sample, process, namer.stack(sample, process), _locate(regions, part, sample))
            for sample, process in islice(taken, _BATCH)
        ]:
            namer.settle()
            regions.forget_ended(batch[-1][0].time_ns)
            for sample, process, stack, (region, variable) in batch:
                row = _row(part, sample, process, stack, lines)
                if access := sample.access:
                    row["address"] = hex(access.address)
                    row |= object_fields(region, access.address, variable)
                    row |= _access_fields(access, viewer.sees_physical)
                yield _without_kernel(row, stack) if viewer.user else row


def _without_kernel(row: Row, stack: list[Frame]) -> Row:
    """Its frames become one, with no address."""
    frames: list[Row] = []
    for frame, (address, name) in zip(row["stack"], stack, strict=True):
        if name is not HIDDEN and not address >> 63:
            frames.append(frame)
        elif name is not HIDDEN or not frames:
            frames.append(frame | {"address": None})
    if int(row.get("address", "0"), 16) >> 63:
        row |= {"address": None, "object_offset": None}
    return row | {"ip": frames[0]["address"], "stack": frames}


def _locate(regions: Regions, part: Part, sample: Sample) -> tuple[Region | None, Name | None]:
    if not sample.access:
        return None, None
    region = regions.at(part.processes, sample.pid, sample.time_ns, sample.access.address)
    return region, regions.variable(region, sample.access.address)


def _row(
    part: Part, sample: Sample, process: Process | None, stack: list[Frame], lines: bool
) -> Row:
    leaf = stack[0][1]
    truncated, why = _ENDINGS.get(sample.callers[-1] if sample.callers else 0, (None, None))
    return {
        "time_ns": sample.time_ns,
        "wall_ns": part.segment.summary.wall_ns(sample.time_ns),
        "pid": sample.pid,
        "tid": sample.tid,
        "cpu": sample.cpu,
        "comm": process and process.comm(sample.tid, sample.time_ns),
        "event": part.events[sample.event],
        "period": sample.period,
        "ip": hex(sample.ip),
        "symbol": leaf.symbol,
        "path": leaf.path,
        "source": leaf.source,
        "backdated": leaf.is_backdated,
        "stack": [_frame(address, name, lines) for address, name in stack],
        "truncated": truncated,
        "truncation": why,
    }


def _access_fields(access: DataAccess, sees_physical: bool) -> Row:
    fault = "major fault" if access.is_major else "minor fault"
    return {
        "physical": hex(access.physical) if access.physical and sees_physical else None,
        "page_size": 1 << access.page_bits if access.page_bits else None,
        "latency": access.latency or None,
        "data_source": format_data_source(access.data_source) if access.data_source else fault,
    }


def _frame(address: int, name: Name, lines: bool) -> Row:
    frame = {"address": hex(address), "symbol": name.symbol, "path": name.path}
    return frame | name.source_lines() if lines else frame
