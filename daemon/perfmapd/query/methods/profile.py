"""Answers `Profile`: the selected samples with their named stacks, packed, for the exports."""

from collections.abc import Iterator
from typing import TypeVar

from perfmapd.model.frames import FrameKind
from perfmapd.native.query.call_tree import NODE_BYTES, STACKED_BYTES, TOTAL
from perfmapd.query.cgroups import container_of, unit_of
from perfmapd.query.context import Context
from perfmapd.query.cpu_time import scales_of
from perfmapd.query.rows.profiles import (
    CodeRow,
    JitFunctionRow,
    SliceRow,
    ThreadRow,
)
from perfmapd.query.sampled_parts import sampled_parts
from perfmapd.query.segment_fields import clock_sync_rows, segment_fields
from perfmapd.query.selection import Part, Selection, Thread
from perfmapd.query.symbolize.names import place_fields
from perfmapd.query.symbolize.stacks import Stacks, wants_data
from perfmapd.query.symbolize.tree_frames import Detail, Frame

# They keep a row near a megabyte, since it passes through the recorder.
_ITEMS_A_ROW, _BYTES_A_ROW = 2000, NODE_BYTES * STACKED_BYTES * TOTAL.size * 80

_Items = TypeVar("_Items", bytes, list[ThreadRow], list[CodeRow], list[JitFunctionRow])


def profile(
    context: Context,
    selection: Selection,
    samples: bool | None = None,
    addresses: bool | None = None,
    lines: bool | None = None,
    inline: bool | None = None,
) -> Iterator[SliceRow]:
    window = context.window(selection.since, selection.until, selection.segment)
    blocks = sum(segment.block_count(since_ns, until_ns) for segment, since_ns, until_ns in window)
    detail = Detail(
        lines=bool(lines),
        addresses=bool(addresses),
        kinds=selection.kinds,
        under=selection.under,
        inline=bool(inline),
    )
    stacks = Stacks(context, detail)
    sent_threads = sent_frames = sent_nodes = 0
    for part in sampled_parts(context, selection):
        for _ in stacks.rounds(part, wants_data(context, part)):
            empty = _empty_slice(context, part, done=min(stacks.blocks_read / max(blocks, 1), 1.0))
            for threads in _pieces(list(map(_thread, stacks.threads[sent_threads:]))):
                yield {**empty, "threads": threads}
            for frames in _pieces(list(map(_frame, stacks.frames[sent_frames:]))):
                yield {**empty, "frames": frames}
            sent_threads, sent_frames = len(stacks.threads), len(stacks.frames)
            for nodes in _pieces(stacks.builder.nodes(sent_nodes)):
                sent_nodes += len(nodes) // NODE_BYTES
                yield {**empty, "nodes": nodes}
            if samples:
                for functions in _pieces(list(_functions(part, stacks))):
                    yield {**empty, "functions": functions}
                for packed in _pieces(stacks.samples()):
                    yield {**empty, "samples": packed}
            else:
                for packed in _pieces(stacks.builder.totals()):
                    yield {**empty, "totals": packed}
    context.notes += stacks.notes()


def _pieces(items: _Items) -> Iterator[_Items]:
    size = _BYTES_A_ROW if isinstance(items, bytes) else _ITEMS_A_ROW
    for at in range(0, len(items), size):
        yield items[at : at + size]


def _empty_slice(context: Context, part: Part, done: float) -> SliceRow:
    summary = part.segment.summary
    return {
        **segment_fields(part),
        "since_ns": max(part.since_ns, summary.started_ns),
        "until_ns": min(part.until_ns, summary.tracked_ns),
        "eras": clock_sync_rows(part),
        "seconds_per_period": scales_of(context, summary),
        "done": done,
        "threads": [],
        "frames": [],
        "functions": [],
        "nodes": b"",
        "totals": b"",
        "samples": b"",
    }


def _thread(thread: Thread) -> ThreadRow:
    return {
        "event": thread.event,
        "pid": thread.pid,
        "tid": thread.tid,
        "comm": thread.comm,
        "process": thread.process,
        "cmdline": thread.cmdline,
        "program": thread.program,
        "cgroup": thread.cgroup,
        "unit": unit_of(thread.cgroup),
        "container_id": container_of(thread.cgroup),
        "state": thread.state,
        "timed": thread.is_timed,
    }


def _frame(frame: Frame) -> CodeRow:
    # The socket has no kind for a marker, which its bracketed path tells apart.
    kind = FrameKind.NATIVE if frame.kind is FrameKind.MARKER else frame.kind
    row: CodeRow = {"symbol": frame.symbol, "path": frame.path, "kind": kind.value}
    if frame.label:
        row["label"] = frame.label
    if frame.is_inlined:
        row["inlined"] = True
    if frame.places:
        row["places"] = list(map(place_fields, frame.places))
    if frame.address:
        row["address"] = hex(frame.address)
    if module := frame.module:
        row["module"] = {
            "start": hex(module.start),
            "end": hex(module.end),
            "offset": module.offset,
            "build_id": module.build_id,
        }
    return row


def _functions(part: Part, stacks: Stacks) -> Iterator[JitFunctionRow]:
    summary = part.segment.summary
    for (pid, start, size, _, symbol), (since_ns, until_ns) in stacks.functions.items():
        yield {
            "pid": pid,
            "symbol": symbol,
            "start": hex(start),
            "end": hex(start + size),
            "since_ns": max(since_ns, summary.started_ns),
            "until_ns": min(until_ns, summary.tracked_ns),
        }
