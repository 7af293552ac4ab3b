"""Pyroscope's /ingest, which takes one service's pprof in each request."""

import gzip
import re
from collections.abc import Iterable, Iterator
from typing import Any

from perfmapd.export.pprof_message import PprofProfile
from perfmapd.numbered import Numbered
from perfmapd.push.batch import Batch, Frame, Owner, Stack
from perfmapd.push.formats import Request
from perfmapd.push.reading import CPU
from perfmapd.times import SECOND

PATH = "/ingest"
_MAX_STACKS = 10_000  # it refuses a profile with over 16,000 by default


def divide(batch: Batch) -> Iterator[Batch]:
    stacks_of: dict[str, list[Stack]] = {}
    for stack in batch.stacks:
        stacks_of.setdefault(batch.owners[stack.owner].service, []).append(stack)
    for stacks in stacks_of.values():
        for at in range(0, len(stacks), _MAX_STACKS):
            yield batch.only(stacks[at : at + _MAX_STACKS])


def _labels(owner: Owner) -> Iterable[tuple[str, str]]:
    """Gives an owner's labels. Each distinct set of them is a series, so they have no pid."""
    labels = owner._asdict()
    del labels["service"]
    return labels.items()


def _write_code(to: Any, frames: list[Frame], strings: Numbered[str]) -> None:
    functions: Numbered[tuple[str, str]] = Numbered()
    binaries: Numbered[str] = Numbered()
    for id, frame in enumerate(frames, 1):
        location = to.location.add(id=id, mapping_id=binaries[frame.binary] + 1)
        location.line.add(function_id=functions[frame.name, frame.file] + 1, line=frame.line)
    for id, (name, file) in enumerate(functions, 1):
        to.function.add(id=id, name=strings[name], filename=strings[file])
    for id, binary in enumerate(binaries, 1):  # has_functions keeps a backend from naming them
        to.mapping.add(id=id, filename=strings[binary], has_functions=True)


def _profile(batch: Batch, labels: dict[str, str]) -> Any:
    strings: Numbered[str] = Numbered()
    strings[""]  # pprof requires string 0 to be empty
    measure, has_counts = batch.measure, batch.measure == CPU
    profile = PprofProfile(
        period_type={"type": strings[measure.period_type], "unit": strings[measure.unit]},
        period=batch.period,
        time_nanos=batch.since_wall_ns,
        duration_nanos=batch.until_wall_ns - batch.since_wall_ns,
    )
    if has_counts:
        profile.sample_type.add(type=strings["samples"], unit=strings["count"])
    profile.sample_type.add(type=strings[measure.type], unit=strings[measure.unit])
    _write_code(profile, batch.frames, strings)
    common = {key.replace(".", "_"): value for key, value in labels.items()}
    of_owner = [dict(_labels(owner)) | common for owner in batch.owners]
    for stack in batch.stacks:
        values = [stack.samples, stack.value] if has_counts else [stack.value]
        sample = profile.sample.add(location_id=[n + 1 for n in stack.frames], value=values)
        kind = batch.frames[stack.frames[0]].kind if stack.frames else ""
        for key, value in (of_owner[stack.owner] | {"frame_kind": kind}).items():
            if value:
                sample.label.add(key=strings[key], str=strings[value])
    profile.string_table.extend(strings)
    return profile


def _plain(name: str) -> str:
    """Makes a name fit for the parameter `name`, whose grammar has no escapes."""
    return re.sub(r"[^A-Za-z0-9_./-]", "_", name) or "unknown"


def encode(batch: Batch, labels: dict[str, str]) -> Request:
    plain, service = _profile(batch, labels).SerializeToString(), _plain(batch.owners[0].service)
    query = {
        "name": f"{service}{{host={_plain(batch.host)},service_name={service}}}",
        "from": str(batch.since_wall_ns // SECOND),
        "until": str(batch.until_wall_ns // SECOND + 1),
        "format": "pprof",
        "spyName": "perfmapd",
    }
    headers = {"Content-Type": "application/octet-stream"}
    return Request(gzip.compress(plain, 3, mtime=0), len(plain), headers, query)


def complaint(body: bytes) -> tuple[int, str]:
    """Reports nothing, since Pyroscope takes a request whole or not at all."""
    return 0, ""
