"""The Gecko profile format, which the Firefox Profiler upgrades from any version."""

import gzip
import json
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

from perfmapd.escapes import printable
from perfmapd.export import Request, Row
from perfmapd.export.output import opened
from perfmapd.export.profile import (
    Array,
    Profile,
    binary_of,
    is_clock,
    name_of,
    numbered,
    pairs,
    split,
)

_VERSION = 24
_ROWS_A_WRITE = 1 << 16
_CATEGORIES = {
    "other": ("Other", "grey"),
    "native": ("Native", "blue"),
    "jit": ("JIT", "green"),
    "kernel": ("Kernel", "orange"),
}
_FRAME_FIELDS = "location relevantForJS innerWindowID implementation optimizations line column"
_FRAME_FIELDS += " category subcategory"


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _schema(fields: str) -> Row:
    return {name: index for index, name in enumerate(fields.split())}


def _table(name: str, fields: str, row: str, *columns: Array) -> Iterator[str]:
    """There may be millions of rows, so it comes in pieces. -1 stands for null."""
    yield f'"{name}":{{"schema":{_json(_schema(fields))},"data":['
    for at in range(0, len(columns[0]), _ROWS_A_WRITE):
        values = zip(*(column[at : at + _ROWS_A_WRITE].tolist() for column in columns), strict=True)
        yield "," * (at > 0) + ",".join(map(row.__mod__, values)).replace("[-1,", "[null,")
    yield "]},"


def _location(frame: Row) -> str:
    """The profiler takes this form apart, and reads nothing more into the name."""
    return (
        f"{printable(name_of(frame))} (in {binary_of(frame).replace(')', ']').replace('(', '[')})"
    )


def _thread(profile: Profile, samples: Array, nodes: Array, first_ns: int) -> Iterator[str]:
    """`nodes` are those of its stacks, sorted, without the root."""
    known = profile.threads[samples["thread"][-1]]
    used, of_node = np.unique(profile.labels[nodes], return_inverse=True)
    frames = [profile.frames[number] for number in used.tolist()]
    parents = profile.parents[nodes]
    prefixes = np.where(parents > 0, np.searchsorted(nodes, parents), -1)
    stacks, times = np.searchsorted(nodes, samples["node"]), (samples["time_ns"] - first_ns) / 1e6
    kinds = np.array([list(_CATEGORIES).index(frame["kind"]) for frame in frames])
    yield "{"
    fields, busy = "stack time eventDelay threadCPUDelta", samples["period"] // 1000
    if is_clock(known["event"]):
        yield from _table("samples", fields, "[%d,%.6f,0,%d]", stacks, times, busy)
    else:
        yield from _table("samples", "stack time eventDelay", "[%d,%.6f,0]", stacks, times)
    yield from _table("stackTable", "prefix frame", "[%d,%d]", prefixes, of_node)
    row = "[%d,false,0,null,null,null,null,%d,0]"
    yield from _table("frameTable", _FRAME_FIELDS, row, np.arange(len(frames)), kinds)
    rest = {
        "name": known["comm"] or "[unknown]",
        "processName": known["process"] or "[unknown]",
        "processType": "default",
        "pid": known["pid"],
        "tid": known["tid"],
        "registerTime": 0,
        "unregisterTime": None,
        "markers": {"schema": _schema("name startTime endTime phase category data"), "data": []},
        "stringTable": list(map(_location, frames)),
    }
    yield _json(rest)[1:]


def _interval_ms(event: str, samples: Array, status: Row) -> float:
    if len(samples) and is_clock(event):
        return float(np.median(samples["period"])) / 1e6 or 1.0
    return float(1000 / (status["frequency"] or 1000))


def _pieces(request: Request, profile: Profile, event: str, samples: Array) -> Iterator[str]:
    first_ns = int(samples["time_ns"][0]) if len(samples) else request.status["started_ns"]
    meta = {
        "version": _VERSION,
        "product": f"{event} on {request.status['host']}",
        "interval": _interval_ms(event, samples, request.status),
        "startTime": (first_ns + profile.wall_offset_ns) / 1e6,
        "shutdownTime": None,
        "processType": 0,
        "stackwalk": 1,
        "debug": 0,
        "gcpoison": 0,
        "asyncstack": 0,
        "presymbolicated": True,
        "markerSchema": [],
        "categories": [
            {"name": name, "color": color, "subcategories": ["Other"]}
            for name, color in _CATEGORIES.values()
        ],
    }
    if is_clock(event):
        meta["sampleUnits"] = {"time": "ms", "eventDelay": "ms", "threadCPUDelta": "µs"}
    yield _json({"meta": meta, "libs": [], "processes": [], "pausedRanges": []})[:-1]
    yield ',"threads":['
    _, of_thread = numbered([(thread["pid"], thread["tid"]) for thread in profile.threads])
    tracks = of_thread[samples["thread"]]
    forest, order = profile.forest(tracks, samples["node"]), np.argsort(tracks, kind="stable")
    found, starts, counts = np.unique(tracks[order], return_index=True, return_counts=True)
    roots = np.append(np.searchsorted(forest, pairs(found, found * 0)), len(forest))
    for index, (start, count) in enumerate(zip(starts, counts, strict=True)):
        request.progress("Writing", start / len(samples))
        nodes = split(forest[roots[index] + 1 : roots[index + 1]])[1]
        yield "," * (index > 0)
        yield from _thread(profile, samples[order[start : start + count]], nodes, first_ns)
    yield "]}\n"


def write(request: Request) -> int:
    is_packed = request.output.endswith(".gz")
    with (
        opened(request) as file,
        gzip.GzipFile("", "wb", 3, file, 0) if is_packed else nullcontext(file) as to,
    ):
        event, samples = (profile := Profile(request)).samples()
        for piece in _pieces(request, profile, event, samples):
            to.write(piece.encode())
    return len(samples)
