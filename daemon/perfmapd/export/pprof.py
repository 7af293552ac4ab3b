"""A gzipped perftools.profiles.Profile, which pprof's profile.proto describes."""

import gzip
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np

from perfmapd.export import Request
from perfmapd.export.fields import name_of, source_of
from perfmapd.export.output import opened
from perfmapd.export.pprof_message import PprofProfile
from perfmapd.export.profile import Array, Profile, mean_period
from perfmapd.model.units import BYTE_EVENTS, EventUnit
from perfmapd.numbered import Numbered
from perfmapd.query.rows.frames import PlaceRow
from perfmapd.query.rows.profiles import CodeRow, ThreadRow

_NO_PLACE: PlaceRow = {"symbol": None, "file": None, "line": None}
_SAMPLES_A_WRITE = 20_000


def _mapping_key(frame: CodeRow) -> tuple[Any, ...]:
    if module := frame.get("module"):
        return frame["path"], module["start"], module["end"], module["offset"], module["build_id"]
    return (frame["path"],)


def _add_mappings(
    to: Any, frames: list[CodeRow], strings: Numbered[str], has_lines: bool
) -> list[int]:
    """Adds the mappings, and returns the id of each frame's.

    `has_functions` keeps pprof from naming addresses by its own guess.
    """
    groups: dict[tuple[Any, ...], list[CodeRow]] = {}
    for frame in frames:
        if frame["path"] is not None and source_of(frame) is None:
            groups.setdefault(_mapping_key(frame), []).append(frame)
    ids: dict[tuple[Any, ...], int] = {}
    # pprof takes the first for the program.
    for key in sorted(groups, key=lambda key: not key[0].startswith("/") or ".so" in key[0]):
        ids[key] = len(ids) + 1
        mapping = to.mapping.add(id=ids[key], filename=strings[key[0] or "[anonymous]"])
        if module := groups[key][0].get("module"):
            mapping.memory_start, mapping.memory_limit = (int(a, 16) for a in key[1:3])
            mapping.file_offset = module["offset"]
            mapping.build_id = strings[module["build_id"] or ""]
        else:
            addresses = [int(frame.get("address", "0"), 16) for frame in groups[key]]
            mapping.memory_start = min(addresses)
            mapping.memory_limit = min(max(addresses) + 1, 2**64 - 1)
        mapping.has_functions = True
        mapping.has_filenames = mapping.has_line_numbers = mapping.has_inline_frames = has_lines
    return [ids.get(_mapping_key(frame), 0) for frame in frames]


def _code(frames: list[CodeRow], strings: Numbered[str], has_lines: bool) -> Any:
    message = PprofProfile()
    functions: Numbered[tuple[str, str]] = Numbered()
    mappings = _add_mappings(message, frames, strings, has_lines)
    for id, (frame, mapping_id) in enumerate(zip(frames, mappings, strict=True), 1):
        address = int(frame.get("address", "0"), 16)
        location = message.location.add(id=id, mapping_id=mapping_id, address=address)
        *places, own = frame.get("places") or [_NO_PLACE]
        places.append({**own, "symbol": name_of(frame), "file": own["file"] or source_of(frame)})
        for place in places:
            function = functions[place["symbol"] or "[inlined]", place["file"] or ""]
            location.line.add(function_id=function + 1, line=place["line"] or 0)
    # With no system name, pprof leaves a name as it is.
    for (name, file), function in functions.items():
        message.function.add(id=function + 1, name=strings[name], filename=strings[file])
    return message


def _labels(thread: ThreadRow, strings: Numbered[str]) -> Any:
    sample = PprofProfile().sample.add()
    texts = {"pid": str(thread["pid"]), "tid": str(thread["tid"]), "cgroup": thread["cgroup"]}
    texts |= {"comm": thread["comm"], "process": thread["process"], "state": thread["state"]}
    texts |= {"unit": thread["unit"], "container_id": thread["container_id"]}
    for key, text in texts.items():
        if text:
            sample.label.add(key=strings[key], str=strings[text])
    return sample


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _samples(profile: Profile, totals: Array, strings: Numbered[str]) -> Iterator[bytes]:
    """Encodes the samples from parts that are encoded once.

    The library takes several times as long.
    """
    labels = [_labels(thread, strings).SerializeToString() for thread in profile.threads]

    @lru_cache(maxsize=1 << 14)
    def rest(thread: int, count: int, period: int) -> bytes:
        values = _varint(count) + _varint(min(period, 2**63 - 1))
        return b"\x12%c%b%b" % (len(values), values, labels[thread])  # Sample's field 2, and 3

    @cache
    def start(stack_bytes: int, rest_bytes: int) -> bytes:
        first = b"\x0a" + _varint(stack_bytes)  # Sample's field 1
        return b"\x12" + _varint(len(first) + stack_bytes + rest_bytes) + first  # Profile's 2

    ids = np.array([_varint(number + 1) for number in range(len(profile.frames))], object)
    joined = map(b"".join, profile.listed(totals["node"], ids))
    for at in range(0, len(totals), _SAMPLES_A_WRITE):
        some = totals[at : at + _SAMPLES_A_WRITE]
        stacks = list(islice(joined, len(some)))
        rests = list(map(rest, *(some[field].tolist() for field in ("thread", "count", "period"))))
        starts = map(start, map(len, stacks), map(len, rests))
        yield b"".join(chain.from_iterable(zip(starts, stacks, rests, strict=True)))


def _header(
    profile: Profile, event: str, totals: Array, strings: Numbered[str], request: Request
) -> Any:
    status = request.status
    unit = EventUnit.BYTES if event in BYTE_EVENTS else status["event_units"].get(event)
    if unit not in (EventUnit.NANOSECONDS, EventUnit.BYTES):  # pprof scales no other
        unit = EventUnit.COUNT
    kind = {"type": strings[event], "unit": strings[str(unit)]}
    comments = [f"recorded by perfmapd on {status['host']}", f"lost: {status['lost']}"]
    return PprofProfile(
        sample_type=[{"type": strings["samples"], "unit": strings["count"]}, kind],
        period_type=kind,
        period=min(mean_period(totals), 2**63 - 1),
        time_nanos=profile.first_wall_ns,
        duration_nanos=max(profile.last_wall_ns - profile.first_wall_ns, 0),
        comment=[strings[comment] for comment in comments],
    )


def write(request: Request) -> int:
    with opened(request, False) as file:
        return write_to(file, request)


def write_to(file: BinaryIO, request: Request) -> int:
    """Writes the profile in pieces.

    Messages that follow one another read as one, so it is never all in memory.
    """
    with gzip.GzipFile("", "wb", 2, file, 0) as packed:
        event, totals = (profile := Profile(request)).totals(addresses=True, lines=request.lines)
        strings: Numbered[str] = Numbered()
        strings[""]  # pprof requires string 0 to be empty
        packed.write(_header(profile, event, totals, strings, request).SerializeToString())
        packed.write(_code(profile.frames, strings, request.lines).SerializeToString())
        packed.writelines(_samples(profile, totals, strings))
        table = [text.encode(errors="backslashreplace") for text in strings]
        packed.write(PprofProfile(string_table=table).SerializeToString())
    return int(totals["count"].sum())
