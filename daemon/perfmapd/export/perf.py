"""A perf.data in which perf shows our names.

perf lets an address mean one thing at a time by its own rules, so each function is given an address
of its own, in a file of symbols beside the perf.data.
"""

import os
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from perfmapd import interrupts
from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.escapes import printable
from perfmapd.export import Request
from perfmapd.export.fields import binary_of, name_of
from perfmapd.export.output import draft_beside, replacing
from perfmapd.export.profile import Array, Profile, distinct, is_sample, pairs, split
from perfmapd.export.symbol_file import offset_of, symbol_file
from perfmapd.model.frames import USER_MARKER
from perfmapd.numbered import Numbered
from perfmapd.times import format_duration

_MMAP, _COMM, _SAMPLE, _LOST_SAMPLES, _FINISHED_ROUND = 1, 3, 9, 13, 68
_BUILD_ID, _HOSTNAME, _ARCH, _COMMAND, _EVENT_DESC = 2, 3, 6, 11, 12
_USER = 2
# IP, TID, TIME, CALLCHAIN, CPU, PERIOD and IDENTIFIER.
_SAMPLE_TYPE = 1 | 2 | 4 | 32 | 128 | 256 | 1 << 16
_FIXED_WORDS = 9  # of a sample, before its frames
_HEADER_BYTES, _ATTR_BYTES = 104, 112
_BINARY_BITS = 28  # of addresses for each
_MARK = "made-by-perfmapd"


def _padded(text: bytes, unit: int = 8) -> bytes:
    return text + bytes(unit - len(text) % unit)


def _record(kind: int, body: bytes, pid: int = 0, tid: int = 0, time_ns: int = 0) -> bytes:
    """Encodes a record that is not a sample. perf acts at once on one whose time is 0."""
    body += struct.pack("<IIQQQ", pid, tid, time_ns, 0, 1)
    return struct.pack("<IHH", kind, _USER, 8 + len(body)) + body


def _escaped(text: str) -> bytes:
    """Escapes and encodes a text, since perf prints every text as it is."""
    return printable(text).encode(errors="backslashreplace")


def _string(text: str) -> bytes:
    return struct.pack("<I", len(padded := _padded(_escaped(text), 64))) + padded


class _Binaries:
    """The made-up binaries, in which each function has an address of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers: Numbered[tuple[str | None, str]] = Numbered()
        self._names: list[Numbered[str]] = []
        self.addresses = np.zeros(0, np.uint64)  # by frame

    def follow(self, profile: Profile) -> None:
        """Gives an address to each frame that the profile has gained."""
        addresses = []
        for frame in profile.frames[len(self.addresses) :]:
            if (number := self._numbers[frame["path"], binary_of(frame)]) == len(self._names):
                self._names.append(Numbered())
            index = self._names[number][name_of(frame)]
            addresses.append((number + 1 << _BINARY_BITS) + offset_of(index))
        self.addresses = np.concatenate([self.addresses, np.array(addresses, np.uint64)])

    def _within(self, number: int) -> str:
        name = printable(self._numbers.items_in_order[number][1]).encode(errors="replace")[:255]
        return f"{number}/{name.decode(errors='ignore').strip('.') or '[unknown]'}"

    def path(self, number: int) -> bytes:
        """Gives a binary's path. perf takes whatever begins with /tmp/perf- for a perf map."""
        path = os.fsencode(self._folder / self._within(number))
        return b"/." + path if path.startswith(b"/tmp/perf-") else path

    def write(self, folder: Path, architecture: str) -> bytes:
        """Writes the files, and returns their build ids, so that perf refuses another export's."""
        table = b""
        for number, names in enumerate(self._names):
            (file := folder / self._within(number)).parent.mkdir()
            escaped = list(map(_escaped, names))
            file.write_bytes(symbol_file(escaped, build_id := os.urandom(20), architecture))
            body = struct.pack("<i24s", -1, build_id) + _padded(self.path(number), 64)
            table += struct.pack("<IHH", 0, _USER, 8 + len(body)) + body
        return table


class _Records:
    """Encodes samples, with the COMM and MMAP records that they need."""

    def __init__(self, profile: Profile, binaries: _Binaries) -> None:
        self.events: Numbered[str] = Numbered()
        self._profile, self._binaries = profile, binaries
        self._threads = np.zeros((0, 3), np.uint64)  # pid, tid, and the event's id
        self._mapped: set[int] = set()  # pairs of pid and binary
        self._comms: dict[int, tuple[int, str]] = {}  # by tid, with its pid

    def of(self, samples: Array, times: Array) -> Iterator[bytes]:
        """Yields the records of some samples, after those of any new names and binaries."""
        self._binaries.follow(self._profile)
        if new := self._profile.threads[len(self._threads) :]:
            rows = [(t["pid"], t["tid"], self.events[t["event"]] + 1) for t in new]
            self._threads = np.concatenate([self._threads, np.array(rows, np.uint64)])
        pids, tids, ids = self._threads[samples["thread"]].T
        frames, starts = self._profile.stacks(samples["node"])
        addresses, depths = self._binaries.addresses[frames], np.diff(starts)
        yield from self._comm_records(samples["thread"], tids, times)
        yield from self._mmap_records(np.repeat(pids, depths), addresses)

        firsts = starts[:-1] + np.arange(len(samples)) * _FIXED_WORDS
        words = np.empty(len(frames) + len(samples) * _FIXED_WORDS, "<u8")
        is_frame = np.ones(len(words), bool)
        header = (depths + _FIXED_WORDS) * 8 << 48 | _USER << 32 | _SAMPLE
        fields = [header, ids, addresses[starts[:-1]], tids << np.uint64(32) | pids, times]
        fields += [samples["cpu"], samples["period"], depths + 1, np.uint64(USER_MARKER)]
        for index, field in enumerate(fields):
            words[firsts + index], is_frame[firsts + index] = field, False
        words[is_frame] = addresses
        yield words.tobytes()
        yield struct.pack("<IHH", _FINISHED_ROUND, 0, 8)

    def _comm_records(self, threads: Array, tids: Array, times: Array) -> Iterator[bytes]:
        order = np.argsort(tids, kind="stable")
        is_change = np.concatenate([[True], threads[order][1:] != threads[order][:-1]])
        for index in order[is_change].tolist():
            thread = self._profile.threads[threads[index]]
            pid, tid, comm = thread["pid"], thread["tid"], thread["comm"]
            if comm and self._comms.get(tid) != (pid, comm):
                self._comms[tid] = pid, comm
                body = struct.pack("<II", pid, tid) + _padded(_escaped(comm))
                yield _record(_COMM, body, pid, tid, int(times[index]))

    def _mmap_records(self, pids: Array, addresses: Array) -> Iterator[bytes]:
        keys = pairs(addresses >> np.uint64(_BINARY_BITS), pids.view(np.int64))
        needed = distinct(keys[np.append(True, keys[1:] != keys[:-1])])
        slots, owners = split(needed)
        for key, slot, pid in zip(needed.tolist(), slots.tolist(), owners.tolist(), strict=True):
            if key not in self._mapped:
                self._mapped.add(key)
                body = struct.pack("<IIQQQ", pid, pid, slot << _BINARY_BITS, 1 << _BINARY_BITS, 0)
                yield _record(_MMAP, body + _padded(self._binaries.path(slot - 1)), pid, pid)


def _attr(number: int, is_clock: bool) -> bytes:
    """Encodes a perf_event_attr. perf knows a clock by its type, and other events only by name."""
    kind, config = (1, 0) if is_clock else (4, number)
    flags = 1 << 8 | 1 << 9 | 1 << 10 | 1 << 18  # mmap, comm, freq, sample_id_all
    fields = struct.pack("<II5Q", kind, _ATTR_BYTES, config, 1000, _SAMPLE_TYPE, 0, flags)
    return fields.ljust(_ATTR_BYTES, b"\0")


def _finish(
    file: BinaryIO, request: Request, events: list[str], build_ids: bytes, host: str, arch: str
) -> None:
    """Writes what follows the records, and then the header."""
    attrs = [_attr(n, request.is_in_nanoseconds(event)) for n, event in enumerate(events)]
    described = struct.pack("<II", len(events), _ATTR_BYTES) + b"".join(
        attrs[n] + struct.pack("<I", 1) + _string(event) + struct.pack("<Q", n + 1)
        for n, event in enumerate(events)
    )
    features = {_BUILD_ID: build_ids, _HOSTNAME: _string(host), _ARCH: _string(arch)}
    # hotspot crashes on a file with no command line.
    features[_COMMAND] = struct.pack("<I", 2) + _string("perfmapctl") + _string("export")
    features[_EVENT_DESC] = described
    data_bytes, at = file.tell() - _HEADER_BYTES, file.tell() + 16 * len(features)
    for feature in features.values():
        file.write(struct.pack("<QQ", at, len(feature)))
        at += len(feature)
    file.write(b"".join(features.values()))
    file.write(struct.pack(f"<{len(events)}Q", *range(1, len(events) + 1)))
    attrs_at, entry_bytes = file.tell(), _ATTR_BYTES + 16
    for number, attr in enumerate(attrs):
        file.write(attr + struct.pack("<QQ", at + 8 * number, 8))
    sections = attrs_at, len(events) * entry_bytes, _HEADER_BYTES, data_bytes, 0, 0
    file.seek(0)
    file.write(struct.pack("<8s8Q", b"PERFILE2", _HEADER_BYTES, entry_bytes, *sections))
    file.write(sum(1 << feature for feature in features).to_bytes(32, "little"))


def write(request: Request) -> int:
    path = Path(os.path.realpath(request.output))
    if request.is_to_stdout or (os.path.exists(path) and not path.is_file()):
        raise UsageError("a perf.data needs a folder of symbols beside it.\nGive -o a plain file.")
    folder = path.with_name(f"{path.name}.symbols")
    if os.path.lexists(folder) and not (folder / _MARK).exists():
        raise PerfmapdError(f"{folder} is in the way.\nMove it, or give -o another name.")
    profile, binaries = Profile(request), _Binaries(folder)
    count = unsampled_ns = 0
    latest_ns = 1
    records = _Records(profile, binaries)
    draft = draft_beside(folder)

    def replace_symbols() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)

    with interrupts.draft(draft), replacing(path, replace_symbols) as file:
        file.write(bytes(_HEADER_BYTES))
        for slice, batch in profile.batches(True):
            is_kept = is_sample(batch)
            unsampled_ns += int(batch["period"][~is_kept].sum())
            if not len(samples := batch[is_kept]):
                continue
            times = samples["time_ns"] + profile.shift_of(slice["boot_id"])
            file.writelines(records.of(samples, times))
            count += len(samples)
            latest_ns = max(latest_ns, int(times.max()))
        if lost := request.status["lost_samples"]:
            # With no time it would be one of perf's totals, which may include mappings.
            file.write(_record(_LOST_SAMPLES, struct.pack("<Q", lost), time_ns=latest_ns))
        file.write(struct.pack("<IHH", _FINISHED_ROUND, 0, 8))
        draft.mkdir()
        (draft / _MARK).touch()
        events = [*records.events] or request.status["events"][:1] or ["samples"]
        host, arch = request.status["host"], request.status["architecture"] or os.uname().machine
        _finish(file, request, events, binaries.write(draft, arch), host, arch)
    if unsampled_ns:
        request.note(
            f"a perf.data has no place for the {format_duration(unsampled_ns)} of CPU time that "
            "was not sampled, so perf's shares are of the rest. Every other format has it"
        )
    return count
