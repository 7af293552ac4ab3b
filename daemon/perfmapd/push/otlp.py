"""OTLP's profiles signal, over HTTP in binary."""

import gzip
from collections.abc import Iterable
from hashlib import blake2b
from importlib.metadata import version

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.profiles.v1development.profiles_service_pb2 import (
    ExportProfilesServiceRequest,
    ExportProfilesServiceResponse,
)
from opentelemetry.proto.profiles.v1development.profiles_pb2 import Profile, ProfilesDictionary

from perfmapd.numbered import Numbered
from perfmapd.push.batch import Batch, Frame, Owner, Stack
from perfmapd.push.formats import Request

PATH = "/v1development/profiles"
_HEADERS = {"Content-Type": "application/x-protobuf", "Content-Encoding": "gzip"}
_VERSION = version("perfmapd")
_FRAME_TYPES = {"python": "cpython", "java": "jvm"}  # the others have the same names
_MAX_STACKS = 20_000


def divide(batch: Batch) -> Iterable[Batch]:
    starts = range(0, len(batch.stacks), _MAX_STACKS)
    return (batch.only(batch.stacks[at : at + _MAX_STACKS]) for at in starts)


def _resource(owner: Owner, host: str) -> dict[str, str]:
    """Gives an owner's attributes, by their names in the semantic conventions."""
    return {
        "host.name": host,
        "service.name": owner.service,
        "systemd.unit.name": owner.unit,
        "container.id": owner.container_id,
        "k8s.container.name": owner.container,
        "k8s.pod.name": owner.pod,
        "k8s.pod.uid": owner.pod_uid,
        "k8s.namespace.name": owner.namespace,
        "process.executable.name": owner.process,
        "process.command_line": owner.command_line,
    }


class _Dictionary:
    """Numbers what a request refers to. Entry 0 of each table is its zero value."""

    def __init__(self) -> None:
        self.strings: Numbered[str] = Numbered()
        self.strings[""]
        self._attributes: Numbered[tuple[str, str]] = Numbered()
        self._stacks: Numbered[tuple[int, ...]] = Numbered()

    def attribute(self, key: str, value: str) -> int:
        return self._attributes[key, value] + 1

    def stack(self, frames: tuple[int, ...]) -> int:
        return self._stacks[frames] + 1 if frames else 0

    def write(self, to: ProfilesDictionary, frames: list[Frame]) -> None:
        for table in ("mapping", "location", "function", "link", "attribute", "stack"):
            getattr(to, f"{table}_table").add()
        self._write_code(to, frames)
        for stack in self._stacks:
            to.stack_table.add(location_indices=[frame + 1 for frame in stack])
        for key, value in self._attributes:
            to.attribute_table.add(key_strindex=self.strings[key]).value.string_value = value
        to.string_table.extend(self.strings)

    def _write_code(self, to: ProfilesDictionary, frames: list[Frame]) -> None:
        functions: Numbered[tuple[str, str]] = Numbered()
        binaries: Numbered[str] = Numbered()
        for frame in frames:
            kind = self.attribute("profile.frame.type", _FRAME_TYPES.get(frame.kind, frame.kind))
            mapping = binaries[frame.binary] + 1 if frame.binary else 0
            location = to.location_table.add(mapping_index=mapping, attribute_indices=[kind])
            function = functions[frame.name, frame.file] + 1
            location.lines.add(function_index=function, line=frame.line)
        strings = self.strings
        for name, file in functions:
            to.function_table.add(name_strindex=strings[name], filename_strindex=strings[file])
        for binary in binaries:
            to.mapping_table.add(filename_strindex=strings[binary])


def _write_profile(to: Profile, batch: Batch, stacks: list[Stack], tables: _Dictionary) -> None:
    measure, strings = batch.measure, tables.strings
    to.sample_type.type_strindex = strings[measure.type]
    to.period_type.type_strindex = strings[measure.period_type]
    to.sample_type.unit_strindex = to.period_type.unit_strindex = strings[measure.unit]
    to.period = batch._replace(stacks=stacks).period
    to.time_unix_nano = batch.since_wall_ns
    to.duration_nano = batch.until_wall_ns - batch.since_wall_ns
    for stack in stacks:
        sample = to.samples.add(stack_index=tables.stack(stack.frames), values=[stack.value])
        if state := batch.owners[stack.owner].state:
            sample.attribute_indices.append(tables.attribute("thread.state", state))


def encode(batch: Batch, labels: dict[str, str]) -> Request:
    """Encodes a batch. If it is sent again it has the same ids, so a backend can tell."""
    request, tables = ExportProfilesServiceRequest(), _Dictionary()
    digest = blake2b(batch.encode().encode()).digest()
    stacks_of: dict[Owner, list[Stack]] = {}
    stateless = [owner._replace(state="") for owner in batch.owners]
    for stack in batch.stacks:
        stacks_of.setdefault(stateless[stack.owner], []).append(stack)
    for number, (owner, stacks) in enumerate(stacks_of.items()):
        own = request.resource_profiles.add()
        for key, value in (_resource(owner, batch.host) | labels).items():
            if value:
                own.resource.attributes.add(key=key).value.string_value = value
        scope = own.scope_profiles.add()
        scope.scope.name, scope.scope.version = "perfmapd", _VERSION
        id = blake2b(digest + number.to_bytes(4), digest_size=16).digest()
        _write_profile(scope.profiles.add(profile_id=id), batch, stacks, tables)
    tables.write(request.dictionary, batch.frames)
    plain = request.SerializeToString()
    return Request(gzip.compress(plain, 3, mtime=0), len(plain), _HEADERS, {})


def complaint(body: bytes) -> tuple[int, str]:
    try:
        partial = ExportProfilesServiceResponse.FromString(body).partial_success
    except DecodeError:
        return 0, "its answer is not OTLP's"
    return partial.rejected_profiles, partial.error_message
