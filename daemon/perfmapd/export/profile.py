"""Reads the answer to the `Profile` method into numpy arrays, for the exports."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perfmapd.errors import PerfmapdError
from perfmapd.export import Request
from perfmapd.export.fields import packed_bytes
from perfmapd.model.units import RUNNING
from perfmapd.native.samples import UNSAMPLED_IP
from perfmapd.numbered import Numbered
from perfmapd.query.rows.profiles import (
    PROFILE,
    ClockSyncRow,
    CodeRow,
    JitFunctionRow,
    SliceRow,
    ThreadRow,
)
from perfmapd.times import SECOND

Array = NDArray[Any]

_IDS = [("thread", "<u4"), ("node", "<u4")]
TOTALS = np.dtype([*_IDS, ("count", "<u8"), ("period", "<u8")])
SAMPLES = np.dtype(
    [
        ("time_ns", "<i8"),
        ("period", "<u8"),
        ("ip", "<u8"),
        ("address", "<u8"),
        *_IDS,
        ("cpu", "<u8"),
    ]
)
_STACKS_A_BATCH = 1 << 15


def is_sample(records: Array) -> Array:
    """Says which of some SAMPLES were sampled. The rest are unsampled time, with only a period."""
    found: Array = records["ip"] != np.uint64(UNSAMPLED_IP)
    return found


def wall_times(times_ns: Array, clock_syncs: list[ClockSyncRow]) -> Array:
    starts = [clock_sync["since_ns"] for clock_sync in clock_syncs[1:]]
    offsets = np.array([clock_sync["wall_offset_ns"] for clock_sync in clock_syncs])
    walls: Array = times_ns + offsets[np.searchsorted(starts, times_ns, "right")]
    return walls


def mean_period(totals: Array) -> int:
    """Gives the mean period of the samples in some TOTALS, or 0 if there are none."""
    sampled = totals[totals["count"] > 0]
    return int(sampled["period"].sum()) // max(int(sampled["count"].sum()), 1)


def numbered(items: list[Any]) -> tuple[list[Any], Array]:
    """Gives the distinct items, and each item's place among them."""
    numbers: Numbered[Any] = Numbered()
    places = [numbers[item] for item in items]
    return numbers.items_in_order, np.array(places, np.int64)


def pairs(high: Array, low: Array) -> Array:
    """Packs each pair into one number, which sorts as the pair would."""
    both: Array = high.astype(np.int64) << 32 | low
    return both


def split(both: Array) -> tuple[Array, Array]:
    return both >> 32, both & 0xFFFFFFFF


def distinct(values: Array) -> Array:
    """Gives the distinct values, sorted. np.unique hashes, which is far slower for millions."""
    ordered = np.sort(values)
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_first]


def summed(keys: Array, *columns: Array) -> tuple[Array, ...]:
    """Gives the distinct keys, sorted, and each column's sums for them."""
    found, places = np.unique(keys, return_inverse=True)
    sums = [np.zeros(len(found), np.uint64) for _ in columns]
    for to, column in zip(sums, columns, strict=True):
        np.add.at(to, places, column)
    return found, *sums


class Profile:
    """The call tree of the selected samples.

    Threads, frames and nodes grow as it is read. Node 0 is the root, which has no frame.
    """

    def __init__(self, request: Request) -> None:
        self.threads: list[ThreadRow] = []
        self.frames: list[CodeRow] = []
        self.functions: list[tuple[JitFunctionRow, SliceRow]] = []  # each with its own slice
        self.timed_events: set[str] = set()  # those whose periods can be had as time
        self.parents = self.labels = self._depths = np.zeros(1, np.uint32)
        self.wall_offset_ns: int = request.status["wall_offset_ns"]  # of the first boot
        self.first_wall_ns = self.last_wall_ns = 0  # of the time that it covers
        self._request = request
        self._shifts: dict[str, int] = {}  # by boot

    def timed_threads(self) -> Array:
        """Says, for each thread, whether its samples are waits that lasted for their periods."""
        return np.array([thread["timed"] for thread in self.threads], bool)

    def running_threads(self) -> Array:
        """Says, for each thread, whether its samples were taken on a CPU."""
        return np.array([thread["state"] in (None, RUNNING) for thread in self.threads], bool)

    def lengths_ns(self, samples: Array) -> Array:
        """Gives how long before its time each of some SAMPLES began, which is 0 but for a wait."""
        is_timed = self.timed_threads()[samples["thread"]]
        lengths: Array = samples["period"].astype(np.int64) * is_timed
        return lengths

    def shift_of(self, boot_id: str) -> int:
        """Gives what must be added to a later boot's times to put them on the first's clock."""
        return self._shifts.get(boot_id, 0)

    def batches(self, samples: bool, **detail: bool) -> Iterator[tuple[SliceRow, Array]]:
        """Yields arrays of SAMPLES or TOTALS, each with the slice that it came in."""
        for slice in self._request.ask(PROFILE, {"samples": samples, **detail}):
            self._request.progress("Reading", slice["done"])
            offset_ns = slice["eras"][0]["wall_offset_ns"]
            if not self._shifts:
                self.wall_offset_ns, self.first_wall_ns = offset_ns, slice["since_ns"] + offset_ns
            self.last_wall_ns = slice["until_ns"] + slice["eras"][-1]["wall_offset_ns"]
            self._shifts.setdefault(slice["boot_id"], offset_ns - self.wall_offset_ns)
            self.threads += slice["threads"]
            self.frames += slice["frames"]
            self.functions += ((function, slice) for function in slice["functions"])
            self.timed_events.update(slice["seconds_per_period"])
            if slice["nodes"]:
                self._add_nodes(np.frombuffer(packed_bytes(slice["nodes"]), "<u4"))
            if packed := slice["samples"] if samples else slice["totals"]:
                yield slice, np.frombuffer(packed_bytes(packed), SAMPLES if samples else TOTALS)
        self._request.progress("Writing", None)

    def _add_nodes(self, fields: Array) -> None:
        above, known = fields[::2], len(self.parents)
        self.parents = np.concatenate([self.parents, above])
        self.labels = np.concatenate([self.labels, fields[1::2]])
        depths = np.ones(len(above), np.uint32)
        while (is_new := above >= known).any():
            depths += is_new
            above = np.where(is_new, self.parents[above], above)
        self._depths = np.concatenate([self._depths, depths + self._depths[above]])

    def totals(self, **detail: bool) -> tuple[str, Array]:
        """Gives the busiest event, and its totals for each thread and stack."""
        found = np.zeros(0, TOTALS)
        waiting: list[Array] = []
        for _, batch in self.batches(False, **detail):
            waiting.append(batch)
            if sum(map(len, waiting)) > 1_000_000 + len(found):
                found, waiting = _merged([found, *waiting]), []
        found = _merged([found, *waiting])
        return self._of_one_event(found, found["count"])

    def samples(self) -> tuple[str, Array]:
        """Gives the busiest event, and its samples in time order by the first boot's clock."""
        packed = bytearray()
        for slice, batch in self.batches(True):
            shifted = batch.copy()
            shifted["time_ns"] += self.shift_of(slice["boot_id"])
            packed += shifted.tobytes()
        return self._in_order(packed)

    def dated_samples(self, max_count: int | None = None, **detail: bool) -> tuple[str, Array]:
        """Does as `samples`, but by the wall clock, and with periods in nanoseconds if possible."""
        packed = bytearray()
        for slice, batch in self.batches(True, **detail):
            dated, scales = batch.copy(), slice["seconds_per_period"]
            dated["time_ns"] = wall_times(batch["time_ns"], slice["eras"])
            threads, of_sample = np.unique(batch["thread"], return_inverse=True)
            events = (self.threads[thread]["event"] for thread in threads.tolist())
            factors = np.array([scales[e] * SECOND if e in scales else 1.0 for e in events])
            dated["period"] = np.round(batch["period"] * factors[of_sample])
            packed += dated.tobytes()
            if max_count and len(packed) > max_count * SAMPLES.itemsize:
                raise PerfmapdError(
                    f"that has over {max_count:,} samples.\nChoose a shorter window."
                )
        return self._in_order(packed)

    def _in_order(self, packed: bytearray) -> tuple[str, Array]:
        event, found = self._of_one_event(np.frombuffer(packed, SAMPLES), None)
        if (found["time_ns"][1:] < found["time_ns"][:-1]).any():
            found = found[np.argsort(found["time_ns"], kind="stable")]
        return event, found

    def _of_one_event(self, rows: Array, counts: Array | None) -> tuple[str, Array]:
        events, of_thread = numbered([thread["event"] for thread in self.threads])
        if len(events) < 2:
            return next(iter(events + self._request.status["events"]), "samples"), rows
        of_row = of_thread[rows["thread"]]
        chosen = int(np.bincount(of_row, None if counts is None else counts.astype(float)).argmax())
        others = ", ".join(sorted({*events} - {events[chosen]}))
        self._request.note(f"this holds {events[chosen]} alone. --event chooses among: {others}")
        return events[chosen], rows[of_row == chosen]

    def stacks(self, nodes: Array) -> tuple[Array, Array]:
        """Gives the frames of all the stacks, leaf first, and the bounds of each stack."""
        starts = np.concatenate([[0], np.cumsum(self._depths[nodes], dtype=np.int64)])
        frames, places = np.empty(starts[-1], np.uint32), starts[:-1]
        while len(nodes):
            frames[places] = self.labels[nodes]
            goes_on = (nodes := self.parents[nodes]) > 0
            nodes, places = nodes[goes_on], places[goes_on] + 1
        return frames, starts

    def listed(self, nodes: Array, of_frame: Array) -> Iterator[list[Any]]:
        """Yields each stack, leaf first, with `of_frame`'s item in place of each frame."""
        for at in range(0, len(nodes), _STACKS_A_BATCH):
            self._request.progress("Writing", at / len(nodes))
            frames, starts = self.stacks(nodes[at : at + _STACKS_A_BATCH])
            items, bounds = of_frame[frames].tolist(), starts.tolist()
            yield from map(items.__getitem__, map(slice, bounds, bounds[1:]))

    def forest(self, groups: Array, nodes: Array) -> Array:
        """Builds a tree for each group: `pairs` of group and node, sorted, parents first."""
        level = distinct(pairs(groups, nodes))
        depths = self._depths[split(level)[1]]
        order = np.argsort(depths, kind="stable")
        bounds = np.searchsorted(depths[order], np.arange(int(depths.max(initial=0)) + 2))
        tips, level, levels = level[order], level[:0], []
        for depth in reversed(range(len(bounds) - 1)):
            group, node = split(level)
            ending_here = tips[bounds[depth] : bounds[depth + 1]]
            level = distinct(np.concatenate([pairs(group, self.parents[node]), ending_here]))
            levels.append(level)
        return np.sort(np.concatenate(levels))


def _merged(batches: list[Array]) -> Array:
    rows = np.concatenate(batches)
    keys, counts, periods = summed(
        pairs(rows["thread"], rows["node"]), rows["count"], rows["period"]
    )
    merged = np.empty(len(keys), TOTALS)
    merged["thread"], merged["node"] = split(keys)
    merged["count"], merged["period"] = counts, periods
    return merged
