"""Raw samples, named, in time order."""

from collections.abc import Iterator
from itertools import islice

from perfmapd.query.context import Context, Row
from perfmapd.query.naming import Namer
from perfmapd.query.selection import Selection

_BATCH = 2000


def samples(context: Context, selection: Selection) -> Iterator[Row]:
    for part in selection.parts(context):
        namer, taken = Namer(context, part.segment), part.samples()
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
                    "stack": [
                        {"address": hex(address), "symbol": name.symbol, "path": name.path}
                        for address, name in stack
                    ],
                }
