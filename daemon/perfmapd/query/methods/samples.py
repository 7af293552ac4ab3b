"""Answers `samples`: each sample with its named stack, in time order."""

from collections.abc import Iterator
from itertools import islice

from perfmapd.model.frames import FrameKind, kind_of_code
from perfmapd.native.samples import (
    NO_STACK_IP,
    WAIT,
    WAIT_ESTIMATED,
    WAIT_GOES_ON,
    DataAccess,
    Sample,
)
from perfmapd.query.access import HIDDEN_PHYSICAL, KernelAccess
from perfmapd.query.context import Context
from perfmapd.query.functions.names import has_function
from perfmapd.query.memory.data_sources import format_data_source
from perfmapd.query.memory.regions import Region, Regions, object_fields
from perfmapd.query.processes import Process
from perfmapd.query.rows.samples import SampleRow
from perfmapd.query.sampled_parts import sampled_parts
from perfmapd.query.selection import Part, Selection
from perfmapd.query.symbolize.frame_filter import note_on_frameless
from perfmapd.query.symbolize.frame_rows import frame_rows, shown_frames, truncation_of
from perfmapd.query.symbolize.names import Name
from perfmapd.query.symbolize.naming import NamedFrame, Namer
from perfmapd.query.waits.parts import WaitPart, state_of
from perfmapd.query.waits.wakers import Wakers

_BATCH = 2000


def samples(context: Context, selection: Selection, lines: bool = False) -> Iterator[SampleRow]:
    viewer, access = context.viewer, KernelAccess(context.viewer)
    kinds, frameless = selection.kinds, 0
    for part in sampled_parts(context, selection):
        has_physical = part.data_events and part.segment.summary.setup.has_physical
        if has_physical and not viewer.sees_physical:
            context.notes.append(HIDDEN_PHYSICAL)
        namer, taken = Namer(context, part.segment, lines), part.samples()
        regions = Regions(context, part.segment, namer)
        is_of_waits = isinstance(part, WaitPart)
        wakers = Wakers(part, namer, access, kinds, lines)
        while batch := [
            (sample, process, namer.stack(sample, process), _locate(regions, part, sample))
            for sample, process in islice(taken, _BATCH)
        ]:
            if is_of_waits:
                for sample, *_ in batch:
                    wakers.note(sample)
            namer.resolve_pending()
            latest, *_ = batch[-1]
            regions.forget_ended(latest.time_ns)
            for sample, process, stack, (region, variable) in batch:
                if not has_function(stack, selection.under):
                    continue
                if not (shown := shown_frames(stack, access, kinds)):
                    frameless += 1
                    continue
                row = _row(part, sample, process, shown, access, kinds, lines)
                if sample.access:
                    row = _with_object(row, sample.access.address, region, variable, access)
                    _add_memory_fields(row, sample.access, viewer.sees_physical)
                if is_of_waits:
                    _add_wait_fields(row, sample, wakers)
                yield row
    context.notes += note_on_frameless(frameless, kinds)


def _locate(regions: Regions, part: Part, sample: Sample) -> tuple[Region | None, Name | None]:
    """Finds the region and the variable at a data sample's address."""
    if not sample.access:
        return None, None
    region = regions.at(part.processes, sample.pid, sample.time_ns, sample.access.address)
    return region, regions.variable(region, sample.access.address)


def _row(
    part: Part,
    sample: Sample,
    process: Process | None,
    stack: list[NamedFrame],
    access: KernelAccess,
    kinds: frozenset[FrameKind],
    lines: bool,
) -> SampleRow:
    truncated, why = truncation_of(sample, kinds)
    _, _, leaf = stack[0]
    shows_ip = access.shows_address(sample.ip, kind_of_code(sample.in_kernel))
    return {
        "time_ns": sample.time_ns,
        "wall_ns": part.segment.summary.wall_ns(sample.time_ns),
        "pid": sample.pid,
        "tid": sample.tid,
        "cpu": sample.cpu,
        "comm": process.comm(sample.tid, sample.time_ns) if process else None,
        "event": part.event_of(sample.event),
        "period": sample.period,
        "ip": hex(sample.ip) if shows_ip and sample.ip != NO_STACK_IP else None,
        "symbol": leaf.symbol,
        "path": leaf.path,
        "source": leaf.source,
        "backdated": leaf.is_backdated,
        "stack": frame_rows(stack, access, lines),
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


def _add_wait_fields(row: SampleRow, sample: Sample, wakers: Wakers) -> None:
    ending = wakers.ending(sample)
    row["state"] = state_of(sample.event)
    row["estimated"] = sample.event & (WAIT | WAIT_ESTIMATED) != WAIT
    row["goes_on"] = bool(sample.event & WAIT_GOES_ON)
    row["ended_by"], row["waker"] = ending["ended_by"], ending["waker"]
