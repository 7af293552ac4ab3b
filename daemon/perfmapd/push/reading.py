"""Reads one event of one window, as a batch."""

import re
import struct
from collections import Counter
from collections.abc import Iterable, Iterator

from perfmapd.export.fields import name_of, packed_bytes, source_of
from perfmapd.model.units import LIVE_BYTES, MAPPED_BYTES, OFF_CPU
from perfmapd.numbered import Numbered
from perfmapd.push.batch import Batch, Frame, Measure, Owner, Stack
from perfmapd.push.kubernetes import Pods
from perfmapd.push.windows import Window
from perfmapd.query.rows.profiles import PROFILE, CodeRow, SliceRow, ThreadRow
from perfmapd.sources import Backend
from perfmapd.times import SECOND

CPU = Measure("cpu", "nanoseconds", "cpu")
_MEASURES = {
    OFF_CPU: Measure("off_cpu", "nanoseconds", "off_cpu"),
    MAPPED_BYTES: Measure("alloc_space", "bytes", "space"),
    LIVE_BYTES: Measure("inuse_space", "bytes", "space"),
}
_TOTAL = struct.Struct("<IIQQ")
_LONGEST_LABEL = 500  # characters, of up to 4 bytes. Pyroscope allows 2,048 bytes


def _text(name: str | None) -> str:
    """Gives valid UTF-8, as protobuf demands."""
    return (name or "").encode(errors="backslashreplace").decode()


def _frame(row: CodeRow) -> Frame:
    place = row["places"][0] if "places" in row else None
    source = source_of(row)
    file, line = (place["file"], place["line"]) if place else (source, 0)
    binary = None if source else row["path"]
    return Frame(_text(name_of(row)), _text(file), line or 0, row["kind"], _text(binary))


def _frames_from(node: int, nodes: list[tuple[int, int]]) -> Iterator[int]:
    while node:
        node, frame = nodes[node]
        yield frame


def _service(thread: ThreadRow, namespace: str, container: str) -> str:
    """Gives a name that lasts from one start to the next, as that of a scope or a pod does not."""
    if namespace and container:
        return f"{namespace}/{container}"
    if (unit := thread["unit"] or "").endswith(".service"):
        return unit.removesuffix(".service").partition("@")[0]
    if thread["cgroup"] == "/" and not thread["cmdline"]:
        return "kernel"
    return thread["program"] or "unknown"


class Reader:
    """Asks a source for profiles, and labels them."""

    def __init__(self, has_lines: bool, has_command_lines: bool) -> None:
        self._has_lines, self._has_command_lines = has_lines, has_command_lines
        self.pods = Pods()

    def read(self, source: Backend, window: Window, event: str, is_cpu: bool) -> Batch:
        """Reads one event of a window.

        `is_cpu` says whether the event's periods count as CPU time, if they are time.
        """
        since_ns = None if event == LIVE_BYTES else window.since_ns
        parameters = {
            "segment": window.segment["number"],
            "since": None if since_ns is None else f"mono:{since_ns}",
            "until": None if window.until_ns is None else f"mono:{window.until_ns}",
            "event": event,
            "uncut": True,  # a wait that went on as one window was read is whole in a later one
            "lines": self._has_lines,
            "inline": self._has_lines,
        }
        return self._batch(source.rows(PROFILE, parameters), window, event, is_cpu)

    def _owner(self, thread: ThreadRow) -> Owner:
        pod = self.pods.of(thread["cgroup"] or "", thread["container_id"] or "")
        labels = (
            _service(thread, pod.namespace, pod.container),
            *(thread["process"], thread["unit"], thread["container_id"], *pod),
            thread["cmdline"] if self._has_command_lines else None,
            thread["state"],
        )
        return Owner._make(_text(label)[:_LONGEST_LABEL] for label in labels)

    def _batch(self, slices: Iterable[SliceRow], window: Window, event: str, is_cpu: bool) -> Batch:
        frames: Numbered[Frame] = Numbered()
        owners: Numbered[Owner] = Numbered()
        frame_of: list[int] = []
        owner_of: list[int] = []
        nodes = [(0, 0)]  # each a parent and a frame
        counts: Counter[tuple[int, tuple[int, ...]]] = Counter()
        values: Counter[tuple[int, tuple[int, ...]]] = Counter()
        name = re.sub(r"[^a-z0-9]+", "_", event.lower()).strip("_")
        measure, scale = _MEASURES.get(event, Measure(name, "count", name)), 1.0
        for row in slices:
            if is_cpu and event in row["seconds_per_period"]:
                measure, scale = CPU, row["seconds_per_period"][event] * SECOND
            frame_of += (frames[_frame(frame)] for frame in row["frames"])
            owner_of += (owners[self._owner(thread)] for thread in row["threads"])
            for parent, frame in struct.iter_unpack("<II", packed_bytes(row["nodes"])):
                nodes.append((parent, frame_of[frame]))
            for thread, node, count, period in _TOTAL.iter_unpack(packed_bytes(row["totals"])):
                key = owner_of[thread], tuple(_frames_from(node, nodes))
                counts[key] += 0 if event in _MEASURES else count  # those are not sampled
                values[key] += round(period * scale)
        stacks = [Stack(*key, counts[key], value) for key, value in sorted(values.items()) if value]
        host, span = _text(window.segment["host"]), window.wall_span_ns
        return Batch(measure, host, *span, frames.items_in_order, owners.items_in_order, stacks)
