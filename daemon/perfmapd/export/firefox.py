"""The Firefox Profiler's processed format, which it upgrades from any version.

The Gecko format is simpler, but has no weights, so it is wrong wherever periods vary.
"""

import gzip
import json
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

from perfmapd.escapes import printable
from perfmapd.export import Request
from perfmapd.export.fields import binary_of, name_of, source_of
from perfmapd.export.output import opened
from perfmapd.export.profile import Array, Profile, is_sample, numbered, pairs, split
from perfmapd.model.frames import FrameKind
from perfmapd.model.units import WAIT_EVENTS
from perfmapd.numbered import Numbered
from perfmapd.query.rows.profiles import CodeRow, ThreadRow

_Json = dict[str, Any]  # an object of the profiler's format

_GECKO_VERSION, _PROCESSED_VERSION = 31, 55
_VALUES_A_WRITE = 1 << 16
_CATEGORIES = {
    "other": ("Other", "grey"),
    FrameKind.NATIVE: ("Native", "blue"),
    FrameKind.JIT: ("JIT", "green"),
    FrameKind.KERNEL: ("Kernel", "orange"),
    FrameKind.PYTHON: ("Python", "yellow"),
    FrameKind.JAVA: ("Java", "magenta"),
}
_LIBRARY = 1  # a type of resource
_INTERVAL = 1  # a marker's phase
_WAIT_SCHEMA = {
    "name": "Wait",
    "display": ["marker-chart", "marker-table", "timeline-overview"],
    "fields": [],
}
_NATIVE_SYMBOL_FIELDS = ("libIndex", "address", "name", "functionSize")


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _column(name: str, values: Array, form: str = "%d") -> Iterator[str]:
    """Yields a JSON array in pieces, since it may have millions of values. -1 stands for null."""
    yield f'"{name}":['
    for at in range(0, len(values), _VALUES_A_WRITE):
        texts = map(form.__mod__, values[at : at + _VALUES_A_WRITE].tolist())
        yield "," * (at > 0) + ",".join("null" if text == "-1" else text for text in texts)
    yield "],"


def _table(length: int, **columns: Any) -> _Json:
    """Makes a table of columns. A column that is not a list has that value in every row."""
    lists = {name: c if isinstance(c, list) else [c] * length for name, c in columns.items()}
    return lists | {"length": length}


def _code(frames: list[CodeRow], libraries: Numbered[str], strings: Numbered[str]) -> _Json:
    """Makes a thread's tables of code, in which each frame is a function."""
    binaries, resources = numbered([printable(binary_of(frame)) for frame in frames])
    functions = _table(
        len(frames),
        name=[strings[printable(name_of(frame))] for frame in frames],
        resource=resources.tolist(),
        **dict.fromkeys(("isJS", "relevantForJS"), False),
        fileName=[strings[printable(file)] if file else None for file in map(source_of, frames)],
        **dict.fromkeys(("lineNumber", "columnNumber")),
    )
    frame_table = _table(
        len(frames),
        func=list(range(len(frames))),
        category=[list(_CATEGORIES).index(frame["kind"]) for frame in frames],
        address=-1,
        **dict.fromkeys(("subcategory", "inlineDepth", "innerWindowID"), 0),
        **dict.fromkeys(("nativeSymbol", "line", "column")),
    )
    resource_table = _table(
        len(binaries),
        name=[strings[binary] for binary in binaries],
        lib=[libraries[binary] for binary in binaries],
        host=None,
        type=_LIBRARY,
    )
    return {
        "funcTable": functions,
        "frameTable": frame_table,
        "resourceTable": resource_table,
        "nativeSymbols": _table(0, **dict.fromkeys(_NATIVE_SYMBOL_FIELDS)),
        "stringArray": strings.items_in_order,
    }


def _library(name: str) -> _Json:
    names = dict.fromkeys(("name", "path", "debugName", "debugPath"), name)
    return names | {"breakpadId": "", "codeId": None, "arch": ""}


def _identity(thread: ThreadRow) -> _Json:
    return {
        "name": printable(thread["comm"] or "[unknown]"),
        "processName": printable(thread["process"] or "[unknown]"),
        "processType": "default",
        "pid": str(thread["pid"]),
        "tid": thread["tid"],
        "isMainThread": thread["pid"] == thread["tid"],
        "processStartupTime": 0,
        "processShutdownTime": None,
        "registerTime": 0,
        "unregisterTime": None,
        "pausedRanges": [],
    }


class _Document:
    """The profile, as pieces of JSON.

    A sample's weight is its period over the mean period, so 1 where all are equal. For the events
    of waiting it is milliseconds, and each wait that was timed is a marker on its thread's track.
    """

    def __init__(self, request: Request, profile: Profile, event: str, samples: Array) -> None:
        self._request, self._profile, self._event, self._samples = request, profile, event, samples
        self._libraries: Numbered[str] = Numbered()
        self._first_ns = request.status["started_ns"]
        self._mean_period = 0.0
        self._is_timed, self._is_running = profile.timed_threads(), profile.running_threads()
        if len(samples):
            self._first_ns = int((samples["time_ns"] - profile.lengths_ns(samples)).min())
            periods = samples["period"][is_sample(samples)]
            self._mean_period = float((periods if len(periods) else samples["period"]).mean())

    def pieces(self) -> Iterator[str]:
        profile, samples = self._profile, self._samples
        yield f'{{"meta":{_json(self._meta())},"threads":['
        _, of_thread = numbered([(thread["pid"], thread["tid"]) for thread in profile.threads])
        tracks = of_thread[samples["thread"]]
        forest, order = profile.forest(tracks, samples["node"]), np.argsort(tracks, kind="stable")
        found, starts, counts = np.unique(tracks[order], return_index=True, return_counts=True)
        roots = np.append(np.searchsorted(forest, pairs(found, found * 0)), len(forest))
        for index, (start, count) in enumerate(zip(starts, counts, strict=True)):
            self._request.progress("Writing", start / len(samples))
            nodes = split(forest[roots[index] + 1 : roots[index + 1]])[1]
            yield "," * (index > 0)
            yield from self._thread(samples[order[start : start + count]], nodes)
        yield f'],"libs":{_json(list(map(_library, self._libraries)))}}}\n'

    def _meta(self) -> _Json:
        status = self._request.status
        meta = {
            "version": _GECKO_VERSION,
            "preprocessedProfileVersion": _PROCESSED_VERSION,
            "product": printable(f"{self._event} on {status['host']}"),
            "interval": 1000 / (status["frequency"] or 1000),
            "startTime": (self._first_ns + self._profile.wall_offset_ns) / 1e6,
            "processType": 0,
            "stackwalk": 1,
            "symbolicated": True,
            "markerSchema": [_WAIT_SCHEMA],
            "categories": [
                {"name": name, "color": color, "subcategories": ["Other"]}
                for name, color in _CATEGORIES.values()
            ],
        }
        if self._request.is_in_nanoseconds(self._event):
            if self._event not in WAIT_EVENTS:
                meta["interval"] = self._mean_period / 1e6 or meta["interval"]
            meta["sampleUnits"] = {"time": "ms", "eventDelay": "ms", "threadCPUDelta": "µs"}
        return meta

    def _thread(self, samples: Array, nodes: Array) -> Iterator[str]:
        """Yields a thread's JSON. `nodes` are those of its stacks, sorted, without the root."""
        profile, periods = self._profile, samples["period"]
        yield '{"samples":{'
        stacks = np.searchsorted(nodes, samples["node"])
        yield from _column("stack", stacks)
        yield from _column("time", (samples["time_ns"] - self._first_ns) / 1e6, "%.6f")
        is_of_waits = self._event in WAIT_EVENTS
        unit = 1e6 if is_of_waits else self._mean_period
        yield from _column("weight", periods / unit if unit else np.ones(len(periods)), "%.6g")
        if self._request.is_in_nanoseconds(self._event):
            on_cpu = periods * self._is_running[samples["thread"]]
            yield from _column("threadCPUDelta", on_cpu // 1000)
        weight_type = "tracing-ms" if is_of_waits else "samples"
        yield f'"weightType":"{weight_type}","length":{len(samples)}}},"stackTable":{{'
        used, of_node = np.unique(profile.labels[nodes], return_inverse=True)
        parents = profile.parents[nodes]
        yield from _column("frame", of_node)
        yield from _column("prefix", np.where(parents > 0, np.searchsorted(nodes, parents), -1))
        yield f'"length":{len(nodes)}}},'
        strings: Numbered[str] = Numbered()
        markers = self._markers(samples, stacks, strings)
        code = _code([profile.frames[number] for number in used.tolist()], self._libraries, strings)
        identity = _identity(profile.threads[samples["thread"][-1]])
        yield _json(identity | code | {"markers": markers})[1:]

    def _markers(self, samples: Array, stacks: Array, strings: Numbered[str]) -> _Json:
        is_timed = self._is_timed[samples["thread"]]
        waits, threads = samples[is_timed], self._profile.threads
        ends = (waits["time_ns"] - self._first_ns) / 1e6
        return _table(
            len(waits),
            name=[strings[threads[number]["state"] or ""] for number in waits["thread"].tolist()],
            data=[{"type": "Wait", "cause": {"stack": at}} for at in stacks[is_timed].tolist()],
            startTime=(ends - waits["period"] / 1e6).tolist(),
            endTime=ends.tolist(),
            phase=_INTERVAL,
            category=0,
        )


def write(request: Request) -> int:
    is_packed = request.output.endswith(".gz")
    with (
        opened(request) as file,
        gzip.GzipFile("", "wb", 3, file, 0) if is_packed else nullcontext(file) as to,
    ):
        event, samples = (profile := Profile(request)).samples()
        for piece in _Document(request, profile, event, samples).pieces():
            to.write(piece.encode())
    return int(is_sample(samples).sum())
