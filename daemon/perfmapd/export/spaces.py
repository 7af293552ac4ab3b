"""The page's picture of an address space over time. Both axes run from 0 to 1.

A space is nearly all gaps, so height goes by what is mapped and sampled. Order is kept.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypedDict

import numpy as np

from perfmapd.escapes import printable
from perfmapd.export import Request
from perfmapd.export.profile import Array, Profile, distinct, summed
from perfmapd.model.frames import is_kernel_address
from perfmapd.model.units import BYTE_EVENTS, OFF_CPU
from perfmapd.numbered import Numbered
from perfmapd.query.rows import LIFETIMES, FrameRow, JitFunctionRow, LifetimeRow
from perfmapd.stack_text import stack_lines

_MAX_PROCESSES, _MAX_BOXES, _MAX_POINTS = 12, 20_000, 30_000
_MAX_FRAMES = 14
_SAMPLED_PART = 0.7  # of the height. The rest is shared by all that is mapped


class SpaceCaption(TypedDict):
    """What the page's script needs of one process, apart from the coordinates."""

    pid: int
    name: str
    samples: int
    boxCount: int
    # Start, end, name, kind, permissions, and the numbers of the stacks that began and ended it.
    boxes: list[tuple[str, str, str, str, str, int, int]]
    stacks: list[str]


class _Box(NamedTuple):
    start: int
    end: int
    name: str
    kind: str  # file, anonymous or function
    perms: str
    since_ns: int
    until_ns: int
    begun_by: str = ""  # a stack, with a frame on each line
    ended_by: str = ""


def _joined(boxes: Iterable[_Box]) -> list[_Box]:
    """Joins the parts of each box, which has one for each segment that it lasts through."""
    found: list[_Box] = []
    for box in sorted(boxes):
        if found and found[-1][:5] == box[:5] and box.since_ns <= found[-1].until_ns:
            if box.until_ns > found[-1].until_ns:
                found[-1] = found[-1]._replace(until_ns=box.until_ns, ended_by=box.ended_by)
        else:
            found.append(box)
    return found


def _box(
    row: LifetimeRow | JitFunctionRow, name: str, kind: str, perms: str, shift_ns: int
) -> _Box:
    start, end = int(row["start"], 16), int(row["end"], 16)
    times = row["since_ns"] + shift_ns, row["until_ns"] + shift_ns
    return _Box(start, end, printable(name), kind, perms, *times)


def _lines(stack: list[FrameRow] | None) -> str:
    return "\n".join(stack_lines(stack or [], _MAX_FRAMES))


def _boxes(
    request: Request, profile: Profile, pids: list[int], is_data: bool
) -> dict[int, list[_Box]]:
    if not pids:
        return {}
    boxes = defaultdict(list)
    for row in request.ask(LIFETIMES, {"pids": pids, "code": not is_data, "stacks": True}):
        kind = "file" if row["path"].startswith("/") else "anonymous"
        name, shift_ns = row["path"] or "[anonymous]", profile.shift_of(row["boot_id"])
        box = _box(row, name, kind, row["perms"], shift_ns)
        box = box._replace(begun_by=_lines(row["begun_by"]), ended_by=_lines(row["ended_by"]))
        if not is_kernel_address(box.end):
            boxes[row["pid"]].append(box)
    if not is_data:
        for function, shift_ns in profile.functions:
            if function["pid"] in pids:
                box = _box(function, function["symbol"], "function", "", shift_ns)
                boxes[function["pid"]].append(box)
    return {pid: _joined(boxes[pid]) for pid in pids}


def _some(count: int, max_count: int) -> Array:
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


def spaces(
    request: Request, profile: Profile, event: str, samples: Array, of_frame: Array
) -> tuple[list[SpaceCaption], dict[str, Array]]:
    """Draws the busiest processes. A point is a sample's code address, or else its data address."""
    if not len(samples) or event in (
        *BYTE_EVENTS,
        OFF_CPU,
    ):  # whose samples are all in the same few calls
        return [], {}
    first_ns, last_ns = samples["time_ns"][[0, -1]].tolist()
    span = last_ns - first_ns + 1
    is_data = event in request.status["data_events"]
    addresses = samples["address" if is_data else "ip"].astype(np.int64)
    of_sample = np.array([thread["pid"] for thread in profile.threads])[samples["thread"]]
    of_sample[addresses <= 0] = 0  # in the kernel, or unsampled time
    is_shown = (of_sample > 0) & (of_sample < 2**31)
    pids, periods = summed(of_sample[is_shown], samples["period"][is_shown])
    busiest = pids[np.argsort(-periods.astype(float), kind="stable")[:_MAX_PROCESSES]].tolist()
    described: list[SpaceCaption] = []
    arrays: dict[str, Array] = {}
    for pid, every in _boxes(request, profile, busiest, is_data).items():
        every = [box for box in every if box.until_ns > first_ns and box.since_ns <= last_ns]
        boxes = [every[at] for at in _some(len(every), _MAX_BOXES)]
        own = np.flatnonzero(of_sample == pid)
        shown = own[_some(len(own), _MAX_POINTS)]
        starts, ends = (np.array([box[side] for box in boxes], np.int64) for side in (0, 1))
        heights = _Heights(starts, ends, addresses[shown])
        times = np.array([(box.since_ns, box.until_ns) for box in boxes], np.int64).reshape(-1, 2).T
        corners = [*(times - first_ns) / span, heights.of(starts), heights.of(ends)]
        points = [(samples["time_ns"][shown] - first_ns) / span, heights.of(addresses[shown])]
        arrays[f"boxes{pid}"] = np.stack(corners, 1).ravel().astype("<f4")
        arrays[f"points{pid}"] = np.stack(points, 1).ravel().astype("<f4")
        arrays[f"leaves{pid}"] = of_frame[profile.labels[samples["node"][shown]]].astype("<u4")
        stacks: Numbered[str] = Numbered()
        described.append(
            {
                "pid": pid,
                "name": printable(profile.threads[samples["thread"][own[-1]]]["process"] or "?"),
                "samples": len(own),
                "boxCount": len(every),
                "boxes": [
                    (
                        hex(b.start),
                        hex(b.end),
                        b.name,
                        b.kind,
                        b.perms,
                        stacks[b.begun_by],
                        stacks[b.ended_by],
                    )
                    for b in boxes
                ],
                "stacks": stacks.items_in_order,
            }
        )
    return described, arrays
