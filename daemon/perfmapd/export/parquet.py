"""Tables of samples, stacks and lifetimes, by host and hour: see docs/parquet.md.

A file holds one hour of one segment. A second run adds to it, and drops nothing that it has.
"""

import fcntl
import os
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from hashlib import blake2b
from itertools import chain, groupby
from pathlib import Path
from typing import Final
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from perfmapd.errors import UsageError
from perfmapd.export import Request
from perfmapd.export.fields import packed_bytes
from perfmapd.export.output import explaining_failure
from perfmapd.export.parquet_files import FRAME_FIELDS, LIFETIMES, SAMPLES, STACKS, merge, read
from perfmapd.export.profile import Array, Profile, distinct, is_sample, wall_times
from perfmapd.model.procmaps import format_perms
from perfmapd.model.units import LIVE_BYTES
from perfmapd.query.rows.profiles import (
    RECTANGLES,
    SEGMENTS,
    RectanglesRow,
    SegmentFields,
    SegmentRow,
    SliceRow,
)

_HOUR_NS = 3600 * 10**9
_OWNER_FIELDS: Final = ("comm", "process", "cgroup", "unit", "container_id", "event", "state")
_ROWS_A_GROUP = 1 << 16
_STACKS_A_GROUP = 1 << 14
_RECTANGLES = np.dtype(
    [
        *((field, "<i8") for field in ("since_ns", "until_ns", "start", "end", "offset")),
        *((field, "<i4") for field in ("pid", "comm", "backing")),
        *(("perms", "u1"), ("ended", "?"), ("exact", "?"), ("padding", "u1")),
    ]
)


def _segment_of(row: SegmentFields) -> tuple[str, str, int]:
    return row["host"], row["boot_id"], row["segment_ns"]


def _path(request: Request, table: str, segment: tuple[str, str, int], hour: int) -> Path:
    host, boot_id, segment_ns = segment
    return Path(
        request.output,
        table,
        f"host={quote(request.host or host or 'unknown', '', errors='replace')}",
        f"hour={datetime.fromtimestamp(hour * 3600, UTC):%Y-%m-%dT%H}",
        f"part-{quote(boot_id, '', errors='replace')}-{segment_ns}.parquet",
    )


def _texts(texts: Iterable[str | None]) -> pa.StringArray:
    escaped = [text and text.encode(errors="backslashreplace").decode() for text in texts]
    return pa.array(escaped, pa.string())


def _extend(columns: dict[str, pa.StringArray], field: str, more: Iterable[str | None]) -> None:
    added = _texts(more)
    columns[field] = pa.concat_arrays([columns[field], added]) if field in columns else added


def _digest(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest())


def _mixed(values: Array) -> Array:
    """Scrambles 64 bits, one to one, so that each bit depends on all."""
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        values = (values ^ values >> np.uint64(31)) * np.uint64(factor)
    return values


class _Tables:
    """Turns a profile's samples and stacks into Arrow tables."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._code: dict[str, pa.StringArray] = {}  # by field: a text for each frame
        self._owners: dict[str, pa.StringArray] = {}  # and for each thread
        self._digests, self._ids = np.zeros(0, np.uint64), np.zeros((0, 2), np.int32)

    def follow(self) -> None:
        """Takes in the frames and threads that the profile has gained."""
        frames = self._profile.frames[len(self._digests) :]
        threads = self._profile.threads[len(self._ids) :]
        codes = [(f["symbol"], f["path"], f["kind"], f.get("label")) for f in frames]
        for place, name in enumerate(FRAME_FIELDS):
            _extend(self._code, name, (code[place] for code in codes))
        for field in _OWNER_FIELDS:
            _extend(self._owners, field, [thread[field] for thread in threads])
        digests = np.array([_digest(repr(code)) for code in codes], np.uint64)
        ids = np.array([(t["pid"], t["tid"]) for t in threads], np.uint32).view(np.int32)
        self._digests = np.concatenate([self._digests, digests])
        self._ids = np.concatenate([self._ids, ids.reshape(-1, 2)])

    def stack_ids(self, nodes: Array, salt: int) -> Array:
        """Hashes each stack. The same names give the same id in the same file, and in no other."""
        ids, places = np.full(len(nodes), salt, np.uint64), np.arange(len(nodes))
        while len(nodes):
            ids[places] = _mixed(ids[places] ^ self._digests[self._profile.labels[nodes]])
            goes_on = (nodes := self._profile.parents[nodes]) > 0
            nodes, places = nodes[goes_on], places[goes_on]
        return ids.view(np.int64)

    def stacks(self, nodes: Array, ids: Array, boot_id: str) -> Iterator[pa.Table]:
        for at in range(0, len(nodes), _STACKS_A_GROUP):
            frames, starts = self._profile.stacks(nodes[at : at + _STACKS_A_GROUP])
            offsets = pa.array(starts, pa.int32())
            columns = [
                pa.ListArray.from_arrays(offsets, t.take(frames)) for t in self._code.values()
            ]
            own = pa.array(ids[at : at + _STACKS_A_GROUP])
            yield pa.table([own, pa.repeat(boot_id, len(own)), *columns], schema=STACKS)

    def samples(self, rows: Array, walls: Array, ids: Array, boot_id: str) -> Iterator[pa.Table]:
        for at in range(0, len(rows), _ROWS_A_GROUP):
            own = rows[part := slice(at, at + _ROWS_A_GROUP)]
            threads, leaves = pa.array(own["thread"]), pa.array(self._profile.labels[own["node"]])
            ips, addresses = (own[field].astype(np.int64) for field in ("ip", "address"))
            columns = {
                "time": pa.array(walls[part] // 1000),
                "time_ns": pa.array(own["time_ns"]),
                "boot_id": pa.repeat(boot_id, len(own)),
                "pid": pa.array(self._ids[own["thread"], 0]),
                "tid": pa.array(self._ids[own["thread"], 1]),
                "cpu": pa.array(own["cpu"].astype(np.int32)),
                "period": pa.array(own["period"].astype(np.int64)),
                "ip": pa.array(ips, mask=(ips == 0) | ~is_sample(own)),
                "address": pa.array(addresses, mask=addresses == 0),
                "stack_id": pa.array(ids[part]),
                **{field: texts.take(threads) for field, texts in self._owners.items()},
                **{field: texts.take(leaves) for field, texts in self._code.items()},
            }
            yield pa.table({name: columns[name] for name in SAMPLES.names}).cast(SAMPLES)


def _keys(table: pa.Table, fields: tuple[str, ...], keys: Array) -> Array:
    for field in fields:
        keys = _mixed(keys ^ table[field].to_numpy().astype(np.uint64))
    return keys


def _digests(column: "pa.ChunkedArray[pa.StringScalar]") -> Array:
    texts = column.combine_chunks().dictionary_encode(null_encoding="encode")
    digests = np.array([_digest(str(text)) for text in texts.dictionary.to_pylist()], np.uint64)
    found: Array = digests[texts.indices.to_numpy()]
    return found


def _sample_keys(table: pa.Table) -> Array:
    kinds = _mixed(_digests(table["event"])) ^ _digests(table["state"])
    return _keys(table, ("time_ns", "tid", "cpu"), kinds)


def _write_hour(
    request: Request, tables: _Tables, segment: tuple[str, str, int], rows: Array, walls: Array
) -> None:
    """Writes one hour of one segment.

    Stacks go first and are pruned last, so that whenever it stops each sample has its stack.
    """
    hour, boot_id = int(walls[0] // _HOUR_NS), segment[1]
    samples, stacks = (_path(request, table, segment, hour) for table in ("samples", "stacks"))
    nodes, of_row = np.unique(rows["node"], return_inverse=True)
    ids = tables.stack_ids(nodes, _digest("/".join(samples.parts[-3:])))
    unique, firsts = np.unique(ids, return_index=True)
    order = np.argsort(nodes[firsts])  # like stacks side by side, which packs better

    def stack_keys(table: pa.Table) -> Array:
        return table["stack_id"].to_numpy()

    new_stacks = nodes[firsts][order], unique[order], boot_id
    had_others = merge(stacks, STACKS, tables.stacks(*new_stacks), stack_keys)
    merge(samples, SAMPLES, tables.samples(rows, walls, ids[of_row], boot_id), _sample_keys)
    if had_others:
        used = pa.array(distinct(np.concatenate(list(map(stack_keys, read(samples, SAMPLES))))))
        kept = (t.filter(pc.is_in(t["stack_id"], used)) for t in read(stacks, STACKS))
        merge(stacks, STACKS, kept)


def _by_segment(profile: Profile) -> Iterator[tuple[SliceRow, Array]]:
    stable = profile.batches(True, uncut=True)  # so that a wait is the same row in any window
    for _, group in groupby(stable, lambda batch: _segment_of(batch[0])):
        slices, batches = zip(*group, strict=True)
        rows = np.concatenate(batches)
        del batches
        yield slices[-1], rows


def _as_snapshot(request: Request, profile: Profile) -> Iterator[tuple[SegmentRow, Array]]:
    """Dates what is still mapped by the window's end.

    Dated by its call, memory that one export has would seem to be there in all later ones.
    """
    segments = [s for s in request.ask(SEGMENTS, {"event": None}) if s["since_ns"] <= s["until_ns"]]
    if segments and (batches := [batch for _, batch in profile.batches(True)]):
        rows = np.concatenate(batches)
        rows["time_ns"] = segments[-1]["until_ns"]
        yield segments[-1], rows


def _write_samples(request: Request) -> int:
    profile, count = Profile(request), 0
    tables = _Tables(profile)
    is_a_level = request.event == LIVE_BYTES
    for source, rows in _as_snapshot(request, profile) if is_a_level else _by_segment(profile):
        segment, walls = _segment_of(source), wall_times(rows["time_ns"], source["eras"])
        hours = walls // _HOUR_NS
        tables.follow()
        for hour in distinct(hours):
            chosen = slice(None) if (is_in := hours == hour).all() else is_in
            _write_hour(request, tables, segment, rows[chosen], walls[chosen])
        count += int(is_sample(rows).sum())
    return count


def _lifetimes(row: RectanglesRow) -> Iterator[tuple[int, pa.Table]]:
    """Yields the row's lifetimes by the hour in which they begin."""
    records, backings = np.frombuffer(packed_bytes(row["records"]), _RECTANGLES), row["backings"]
    since, until = (wall_times(records[field], row["eras"]) for field in ("since_ns", "until_ns"))
    inodes = [inode and inode - (inode >> 63 << 64) for inode in (b["inode"] for b in backings)]
    columns = {
        **{field: pa.array(records[field]) for field in _RECTANGLES.fields or ()},
        "since": pa.array(since // 1000),
        "until": pa.array(until // 1000),
        "boot_id": pa.repeat(row["boot_id"], len(records)),
    }
    for field, values, numbers in (
        ("comm", _texts(row["comms"]), "comm"),
        ("perms", _texts(map(format_perms, range(16))), "perms"),
        ("device", _texts(backing["device"] for backing in backings), "backing"),
        ("path", _texts(backing["path"] for backing in backings), "backing"),
        ("inode", pa.array(inodes, pa.int64()), "backing"),
    ):
        columns[field] = values.take(pa.array(records[numbers]))
    table = pa.table({name: columns[name] for name in LIFETIMES.names}).cast(LIFETIMES)
    for hour in distinct(hours := since // _HOUR_NS):
        yield int(hour), table.filter(pa.array(hours == hour))


def _lifetime_keys(table: pa.Table) -> Array:
    return _keys(table, ("pid", "start", "since_ns"), np.zeros(len(table), np.uint64))


def _write_lifetimes(request: Request) -> None:
    for segment, rows in groupby(request.ask(RECTANGLES, {}), _segment_of):
        hours: dict[int, list[pa.Table]] = {}
        for hour, table in chain.from_iterable(map(_lifetimes, rows)):
            hours.setdefault(hour, []).append(table)
        for hour, tables in hours.items():
            path = _path(request, "lifetimes", segment, hour)
            merge(path, LIFETIMES, tables, _lifetime_keys)


def write(request: Request) -> int:
    if request.is_to_stdout:
        raise UsageError("parquet is a folder of files.\nGive -o its name.")
    with explaining_failure(folder := Path(request.output)):
        folder.mkdir(parents=True, exist_ok=True)
        with open(os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            count = _write_samples(request)
            _write_lifetimes(request)
    return count
