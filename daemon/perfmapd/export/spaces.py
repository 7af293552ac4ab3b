"""The page's picture of an address space over time.

A space is nearly all gaps, so height goes by what is mapped and sampled. Order is kept.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypedDict

import numpy as np

from perfmapd.export import Request
from perfmapd.export.page_facts import MS
from perfmapd.export.profile import Array, Profile, distinct, summed, wall_times
from perfmapd.model.frames import is_kernel_address
from perfmapd.model.units import BYTE_EVENTS, OFF_CPU
from perfmapd.numbered import Numbered
from perfmapd.query.rows.profiles import LIFETIMES, CodeRow, LifetimeRow
from perfmapd.stack_text import stack_lines

_MAX_BOXES, _MAX_POINTS = 20_000, 20_000
_SAMPLED_PART = 0.7  # of the height. The rest is shared by all that is mapped

UNPLACED_EVENTS = (*BYTE_EVENTS, OFF_CPU)  # whose samples are all in the same few calls


class Rectangle(TypedDict):
    """A mapping, or a JIT function. Its times are by the wall clock, and in milliseconds."""

    start: str
    end: str
    name: str
    kind: str  # file, anonymous or function
    perms: str
    since: float
    until: float
    sinceNs: str  # too long for a number in JavaScript
    untilNs: str
    begun: bool
    ended: bool
    exact: bool
    floor: float  # from 0 to 1
    ceiling: float
    begunBy: int  # the number of a stack
    endedBy: int
    hits: list[int]  # pairs of a time and a count of samples


class Picture(TypedDict):
    """One process's space. The counts are those before the lists were thinned."""

    pid: int
    hasSamples: bool
    boxCount: int
    pointCount: int
    boxes: list[Rectangle]
    points: list[tuple[float, float, int]]  # a time, a height and the number of a frame
    frames: list[CodeRow]
    stacks: list[tuple[str, ...]]  # as lines. The first is none


class _Box(NamedTuple):
    """The part of a rectangle that lies in one segment, or several parts joined."""

    start: int
    end: int
    name: str
    kind: str
    perms: str
    boot_id: str
    since_ns: int
    until_ns: int
    since_wall_ns: int
    until_wall_ns: int
    begun: bool = False
    ended: bool = False
    exact: bool = True
    begun_by: tuple[str, ...] = ()
    ended_by: tuple[str, ...] = ()

    def is_continued_by(self, later: "_Box") -> bool:
        is_same = self[:6] == later[:6]  # from `start` to `boot_id`
        return is_same and later.since_ns <= self.until_ns and not self.ended


def _joined(boxes: Iterable[_Box]) -> list[_Box]:
    """Joins the parts that one rectangle has in successive segments."""
    found: list[_Box] = []
    for box in sorted(boxes):
        if not (found and found[-1].is_continued_by(box)):
            found.append(box)
        elif box.until_ns > (first := found[-1]).until_ns:
            found[-1] = box._replace(
                since_ns=first.since_ns,
                since_wall_ns=first.since_wall_ns,
                begun=first.begun,
                exact=first.exact and box.exact,
                begun_by=first.begun_by,
            )
    return found


def _mapping_box(row: LifetimeRow) -> _Box:
    return _Box(
        *(int(row["start"], 16), int(row["end"], 16)),
        row["path"] or "[anonymous]",
        "file" if row["path"].startswith("/") else "anonymous",
        *(row["perms"], row["boot_id"]),
        *(row["since_ns"], row["until_ns"], row["since_wall_ns"], row["until_wall_ns"]),
        *(row["begun"], row["ended"], row["exact"]),
        begun_by=tuple(stack_lines(row["begun_by"] or [])),
        ended_by=tuple(stack_lines(row["ended_by"] or [])),
    )


def _function_boxes(profile: Profile) -> Iterator[tuple[int, _Box]]:
    for row, slice in profile.functions:
        start, end = int(row["start"], 16), int(row["end"], 16)
        times = row["since_ns"], row["until_ns"]
        since_wall_ns, until_wall_ns = wall_times(np.array(times), slice["eras"]).tolist()
        names = row["symbol"], "function", "", slice["boot_id"]
        yield row["pid"], _Box(start, end, *names, *times, since_wall_ns, until_wall_ns)


def _some(count: int, max_count: int) -> Array:
    """Picks at most `max_count` indexes, evenly spread."""
    return np.linspace(0, count - 1, min(count, max_count)).astype(np.int64)


class _Heights:
    """Maps addresses to heights, from 0 to 1."""

    def __init__(self, starts: Array, ends: Array, points: Array) -> None:
        self._edges = edges = distinct(np.concatenate([starts, ends, [0, 2**63 - 1]]))
        opened = np.searchsorted(np.sort(starts), edges[:-1], "right")
        is_mapped = opened > np.searchsorted(np.sort(ends), edges[:-1], "right")
        sizes = np.log2(np.diff(edges) + 1.0)
        mapped = np.where(is_mapped, sizes, 3.0)
        sampled = np.sqrt(np.bincount(self._stretch(points), minlength=len(sizes)))
        weights = (1 - _SAMPLED_PART) * mapped / mapped.sum()
        weights += _SAMPLED_PART * sampled / max(sampled.sum(), 1)
        self._heights = np.concatenate([[0], np.cumsum(weights / weights.sum())])

    def _stretch(self, addresses: Array) -> Array:
        return (
            np.minimum(np.searchsorted(self._edges, addresses, "right"), len(self._edges) - 1) - 1
        )

    def of(self, addresses: Array) -> Array:
        at = self._stretch(addresses)
        part = (addresses - self._edges[at]) / (self._edges[at + 1] - self._edges[at])
        heights: Array = self._heights[at] + part * (self._heights[at + 1] - self._heights[at])
        return heights


class _Hits:
    """Finds the samples in a box, by searching the fewer: those of its times, or its addresses."""

    def __init__(self, times: Array, addresses: Array, grain_ns: int | None) -> None:
        self._times, self._addresses, self._grain_ns = times, addresses, grain_ns
        self._order = np.argsort(addresses, kind="stable")
        self._rising = addresses[self._order]

    def of(self, box: _Box) -> list[int]:
        first, last = np.searchsorted(self._times, (box.since_wall_ns, box.until_wall_ns))
        low, high = np.searchsorted(self._rising, (box.start, box.end))
        if last - first < high - low:
            addresses = self._addresses[first:last]
            times = self._times[first:last][(addresses >= box.start) & (addresses < box.end)]
        else:
            places = self._order[low:high]
            times = self._times[places[(places >= first) & (places < last)]]
        if not len(times):
            return []
        if not self._grain_ns:
            return [int(times.min()) // MS, len(times)]
        ticks, counts = np.unique(times // self._grain_ns, return_counts=True)
        found: list[int] = np.stack([ticks * self._grain_ns // MS, counts], 1).ravel().tolist()
        return found


class Spaces:
    """Draws processes of a profile. A point is a sample's code address, or its data address."""

    def __init__(self, request: Request, profile: Profile, event: str, samples: Array) -> None:
        """`samples` are the profile's dated ones."""
        self._request, self._profile, self._event = request, profile, event
        self._is_data = event in request.status["data_events"]
        addresses = samples["address" if self._is_data else "ip"].astype(np.int64)
        is_running = profile.running_threads()[samples["thread"]]
        # The kernel's addresses are negative, and so is that of unsampled time.
        is_placed = (addresses > 0) & is_running & (event not in UNPLACED_EVENTS)
        self._samples, self._addresses = samples[is_placed], addresses[is_placed]
        pids = np.array([thread["pid"] for thread in profile.threads], np.int64)
        self._pids = pids[self._samples["thread"]]
        self._owners, self._weights = summed(pids[samples["thread"]], samples["period"])

    def busiest(self, count: int) -> list[int]:
        ranked = self._owners[np.argsort(-self._weights.astype(float), kind="stable")].tolist()
        return [pid for pid in ranked if 0 < pid < 2**31][:count]

    def pictures(self, pids: list[int], has_data: bool, grain_ns: int | None) -> Iterator[Picture]:
        """Gives a picture of each process. With `has_data`, it has the data mappings too.

        With no `grain_ns`, the samples of a box are counted as if all were taken at once.
        """
        if not pids:
            return iter(())
        boxes = defaultdict(list)
        is_of_code = not (has_data or self._is_data or self._event in BYTE_EVENTS)
        wanted = {"pids": pids, "event": None, "code": is_of_code, "stacks": True}
        for row in self._request.ask(LIFETIMES, wanted):
            if not is_kernel_address(int(row["end"], 16)):
                boxes[row["pid"]].append(_mapping_box(row))
        if not self._is_data:
            for pid, box in _function_boxes(self._profile):
                boxes[pid].append(box)
        return (self._picture(pid, _joined(boxes[pid]), grain_ns) for pid in pids)

    def _picture(self, pid: int, every: list[_Box], grain_ns: int | None) -> Picture:
        boxes = [every[at] for at in _some(len(every), _MAX_BOXES)]
        samples, addresses = (some[self._pids == pid] for some in (self._samples, self._addresses))
        shown = _some(len(samples), _MAX_POINTS)
        starts = np.array([box.start for box in boxes], np.int64)
        ends = np.array([box.end for box in boxes], np.int64)
        heights = _Heights(starts, ends, addresses[shown])
        levels = zip(heights.of(starts).tolist(), heights.of(ends).tolist(), strict=True)
        hits = _Hits(np.ascontiguousarray(samples["time_ns"]), addresses, grain_ns)
        stacks: Numbered[tuple[str, ...]] = Numbered()
        stacks[()]  # takes number 0, which stands for no stack
        leaves = self._profile.labels[samples["node"][shown]]
        labels, frames = np.unique(leaves, return_inverse=True)
        times = samples["time_ns"][shown] // (MS // 10) / 10
        columns = times, heights.of(addresses[shown]).round(6), frames
        return {
            "pid": pid,
            "hasSamples": self._event not in UNPLACED_EVENTS,
            "boxCount": len(every),
            "pointCount": len(samples),
            "boxes": [
                _rectangle(box, level, hits.of(box), stacks)
                for box, level in zip(boxes, levels, strict=True)
            ],
            "points": list(zip(*(column.tolist() for column in columns), strict=True)),
            "frames": [self._profile.frames[label] for label in labels.tolist()],
            "stacks": stacks.items_in_order,
        }


def _rectangle(
    box: _Box, levels: tuple[float, float], hits: list[int], stacks: Numbered[tuple[str, ...]]
) -> Rectangle:
    return {
        "start": hex(box.start),
        "end": hex(box.end),
        "name": box.name,
        "kind": box.kind,
        "perms": box.perms,
        "since": box.since_wall_ns / MS,
        "until": box.until_wall_ns / MS,
        "sinceNs": str(box.since_wall_ns),
        "untilNs": str(box.until_wall_ns),
        "begun": box.begun,
        "ended": box.ended,
        "exact": box.exact,
        "floor": levels[0],
        "ceiling": levels[1],
        "begunBy": stacks[box.begun_by],
        "endedBy": stacks[box.ended_by],
        "hits": hits,
    }
