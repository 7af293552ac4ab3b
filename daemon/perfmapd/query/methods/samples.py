"""Answers `samples`: each sample with its named stack, in time order."""

from collections.abc import Iterator
from itertools import islice

from perfmapd.model.frames import CUT_MARKER, KINDS_OF_CODE, FrameKind, kind_of_code
from perfmapd.native.samples import (
    ENDS_AT_ENTRY,
    ENDS_DEEPER,
    ENDS_FALLBACK,
    ENDS_UNCOPIED,
    ENDS_UNKNOWN,
    DataAccess,
    Sample,
)
from perfmapd.query.access import HIDDEN_PHYSICAL, KernelAccess
from perfmapd.query.context import Context
from perfmapd.query.memory.data_sources import format_data_source
from perfmapd.query.memory.regions import Region, Regions, object_fields
from perfmapd.query.processes import Process
from perfmapd.query.rows import FrameRow, SampleRow
from perfmapd.query.selection import Part, Selection
from perfmapd.query.symbolize.frame_filter import note_on_frameless, shows_truncation
from perfmapd.query.symbolize.names import Name
from perfmapd.query.symbolize.naming import NamedFrame, Namer

_BATCH = 2000
_ENDINGS = {
    ENDS_AT_ENTRY: (False, None),
    ENDS_DEEPER: (True, "too_deep"),
    ENDS_UNCOPIED: (True, "not_copied"),
    ENDS_UNKNOWN: (True, "no_rule"),
    ENDS_FALLBACK: (True, "frame_pointers"),
}


def samples(context: Context, selection: Selection, lines: bool = False) -> Iterator[SampleRow]:
    viewer, access = context.viewer, KernelAccess(context.viewer)
    kinds, frameless = selection.kinds, 0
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
            namer.resolve_pending()
            regions.forget_ended(batch[-1][0].time_ns)
            for sample, process, stack, (region, variable) in batch:
                if not (shown := _shown(stack, access, kinds)):
                    frameless += 1
                    continue
                row = _row(part, sample, process, shown, access, kinds, lines)
                if sample.access:
                    row = _with_object(row, sample.access.address, region, variable, access)
                    _add_memory_fields(row, sample.access, viewer.sees_physical)
                yield row
    context.notes += note_on_frameless(frameless, kinds)


def _locate(regions: Regions, part: Part, sample: Sample) -> tuple[Region | None, Name | None]:
    """Finds the region and the variable at a data sample's address."""
    if not sample.access:
        return None, None
    region = regions.at(part.processes, sample.pid, sample.time_ns, sample.access.address)
    return region, regions.variable(region, sample.access.address)


def _shown(
    stack: list[NamedFrame], access: KernelAccess, kinds: frozenset[FrameKind]
) -> list[NamedFrame]:
    """Gives the frames that are wanted and may be seen, each with its final kind."""
    frames = [(name.kind_of(kind), address, name) for kind, address, name in stack]
    if not access.is_whole:
        frames = [f for index, f in enumerate(frames) if access.shows_frame(f[0], not index)]
    return frames if kinds is KINDS_OF_CODE else [frame for frame in frames if frame[0] in kinds]


def _frames(stack: list[NamedFrame], access: KernelAccess, lines: bool) -> list[FrameRow]:
    frames: list[FrameRow] = []
    is_whole = access.is_whole  # which saves a call for each frame
    for kind, address, name in stack:
        has_address = address or kind is not FrameKind.PYTHON
        is_shown = has_address and (is_whole or access.shows_address(address, kind))
        frame: FrameRow = {
            "address": hex(address) if is_shown else None,
            "symbol": name.symbol,
            "path": name.path,
            "kind": str(kind),
        }
        frames.append({**frame, **name.source_lines()} if lines else frame)
    return frames


def _truncation(sample: Sample, kinds: frozenset[FrameKind]) -> tuple[bool | None, str | None]:
    ending = sample.callers[-2:]
    if not shows_truncation(kinds, CUT_MARKER in ending):
        return False, None
    return _ENDINGS.get(ending[-1] if ending else 0, (None, None))


def _row(
    part: Part,
    sample: Sample,
    process: Process | None,
    stack: list[NamedFrame],
    access: KernelAccess,
    kinds: frozenset[FrameKind],
    lines: bool,
) -> SampleRow:
    truncated, why = _truncation(sample, kinds)
    leaf = stack[0][2]
    shows_ip = access.shows_address(sample.ip, kind_of_code(sample.in_kernel))
    return {
        "time_ns": sample.time_ns,
        "wall_ns": part.segment.summary.wall_ns(sample.time_ns),
        "pid": sample.pid,
        "tid": sample.tid,
        "cpu": sample.cpu,
        "comm": process.comm(sample.tid, sample.time_ns) if process else None,
        "event": part.events[sample.event],
        "period": sample.period,
        "ip": hex(sample.ip) if shows_ip else None,
        "symbol": leaf.symbol,
        "path": leaf.path,
        "source": leaf.source,
        "backdated": leaf.is_backdated,
        "stack": _frames(stack, access, lines),
        "truncated": truncated,
        "truncation": why,
    }


def _with_object(
    row: SampleRow, address: int, region: Region | None, variable: Name | None, access: KernelAccess
) -> SampleRow:
    row = {**row, "address": hex(address), **object_fields(region, address, variable)}
    if not access.shows_address(address):
        row["address"] = row["object_offset"] = None
    return row


def _add_memory_fields(row: SampleRow, data: DataAccess, sees_physical: bool) -> None:
    fault = "major fault" if data.is_major else "minor fault"
    row["physical"] = hex(data.physical) if data.physical and sees_physical else None
    row["page_size"] = 1 << data.page_bits if data.page_bits else None
    row["latency"] = data.latency or None
    row["data_source"] = format_data_source(data.data_source) if data.data_source else fault
