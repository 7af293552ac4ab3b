"""Raw samples, named, in time order."""

from collections.abc import Iterator
from itertools import islice

from perfmapd.query.context import Context, Row
from perfmapd.query.names import Name
from perfmapd.query.naming import Namer
from perfmapd.query.selection import Selection

_BATCH = 2000


def samples(context: Context, selection: Selection, lines: bool = False) -> Iterator[Row]:
    for part in selection.parts(context):
        namer, taken = Namer(context, part.segment, lines), part.samples()
        while batch := [(*found, namer.stack(*found)) for found in islice(taken, _BATCH)]:
            namer.settle()
            for sample, process, stack in batch:
                leaf = stack[0][1]
                yield {
                    "time_ns": sample.time_ns,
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
                }


def _frame(address: int, name: Name, lines: bool) -> Row:
    frame = {"address": hex(address), "symbol": name.symbol, "path": name.path}
    return frame | name.source_lines() if lines else frame
