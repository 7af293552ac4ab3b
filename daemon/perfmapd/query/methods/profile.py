"""Every selected sample with its named stack, packed, for exports. See io.perfmapd.varlink."""

from collections.abc import Iterator

from perfmapd.native.call_tree import NODE_BYTES, STACKED_BYTES, TOTAL
from perfmapd.query.context import Context, Row
from perfmapd.query.selection import Part, Selection
from perfmapd.query.symbolize.names import place_fields
from perfmapd.query.symbolize.stacks import Detail, Frame, Stacks, Thread, wants_data

# They keep a row near a megabyte, since it passes through the recorder.
_ITEMS_A_ROW, _BYTES_A_ROW = 2000, NODE_BYTES * STACKED_BYTES * TOTAL.size * 80
_EMPTY: Row = {"threads": [], "frames": [], "functions": []}
_EMPTY |= {"nodes": b"", "totals": b"", "samples": b""}


def profile(
    context: Context,
    selection: Selection,
    samples: bool | None = None,
    addresses: bool | None = None,
    lines: bool | None = None,
) -> Iterator[Row]:
    window = context.window(selection.since, selection.until)
    blocks = sum(segment.block_count(since_ns, until_ns) for segment, since_ns, until_ns in window)
    stacks = Stacks(context, Detail(lines=bool(lines), addresses=bool(addresses)))
    threads = frames = nodes = 0  # that have been told
    for part in selection.parts(context):
        for _ in stacks.rounds(part, wants_data(context, part)):
            done = min(stacks.blocks_read / max(blocks, 1), 1.0)
            header = origin_fields(part) | _times(part) | {"done": done} | _EMPTY
            listed = {
                "threads": list(map(_thread, stacks.threads[threads:])),
                "frames": list(map(_frame, stacks.frames[frames:])),
                "functions": list(_functions(part, stacks)) if samples else [],
            }
            for field, items in listed.items():
                for at in range(0, len(items), _ITEMS_A_ROW):
                    yield header | {field: items[at : at + _ITEMS_A_ROW]}
            packed = {"nodes": stacks.builder.nodes(nodes)}
            if samples:
                packed["samples"] = stacks.builder.samples()
            else:
                packed["totals"] = stacks.builder.totals()
            threads, frames = len(stacks.threads), len(stacks.frames)
            nodes += len(packed["nodes"]) // NODE_BYTES
            for field, data in packed.items():
                for at in range(0, len(data), _BYTES_A_ROW):
                    yield header | {field: data[at : at + _BYTES_A_ROW]}
    context.notes += stacks.adviser.advice()


def origin_fields(part: Part) -> Row:
    summary = part.segment.summary
    setup = summary.setup
    return {"host": setup.host, "boot_id": setup.boot_id, "segment_ns": summary.started_ns}


def _times(part: Part) -> Row:
    summary = part.segment.summary
    return {
        "since_ns": max(part.since_ns, summary.started_ns),
        "until_ns": min(part.until_ns, summary.tracked_ns),
        "eras": [
            {"since_ns": e.time_ns, "wall_offset_ns": e.wall_offset_ns} for e in summary.clock_syncs
        ],
    }


def _thread(thread: Thread) -> Row:
    row = thread._asdict()
    del row["holder"]
    return row


def _frame(frame: Frame) -> Row:
    row: Row = {"symbol": frame.symbol, "path": frame.path, "kind": frame.kind}
    if frame.places:
        row["places"] = list(map(place_fields, frame.places))
    if frame.address:
        row["address"] = hex(frame.address)
    if module := frame.module:
        bounds = {"start": hex(module.start), "end": hex(module.end)}
        row["module"] = module._asdict() | bounds
    return row


def _functions(part: Part, stacks: Stacks) -> Iterator[Row]:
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
