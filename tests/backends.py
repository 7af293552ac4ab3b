"""A backend on loopback, which decodes what is pushed and holds it to the documented rules."""

import gzip
import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl

from opentelemetry.proto.collector.profiles.v1development.profiles_service_pb2 import (
    ExportProfilesServiceRequest,
)

from perfmapd.export.pprof_message import PprofProfile

LARGEST = 4 << 20
TABLES = ("mapping", "location", "function", "link", "attribute", "stack")


class Sample(NamedTuple):
    type: str
    unit: str
    value: int
    names: tuple  # leaf first
    kinds: tuple  # of each frame, or of the leaf alone
    labels: dict
    since_ns: int


def _at(table, index):
    assert 0 <= index < len(table), "an index is out of range"
    return table[index]


def _otlp_samples(headers, query, body):
    assert headers["Content-Type"] == "application/x-protobuf"
    plain = gzip.decompress(body) if headers["Content-Encoding"] == "gzip" else body
    assert len(plain) <= LARGEST
    request = ExportProfilesServiceRequest.FromString(plain)
    tables, strings = request.dictionary, request.dictionary.string_table
    assert (strings[0], len(set(strings))) == ("", len(strings))
    for name in TABLES:
        entries = [entry.SerializeToString() for entry in getattr(tables, f"{name}_table")]
        assert (entries[0], len(set(entries))) == (b"", len(entries)), name

    def attributes(holder):
        found = (_at(tables.attribute_table, index) for index in holder.attribute_indices)
        return {_at(strings, own.key_strindex): own.value.string_value for own in found}

    for resource in request.resource_profiles:
        labels = {own.key: own.value.string_value for own in resource.resource.attributes}
        assert {"service.name", "host.name"} <= labels.keys()
        for profile in (own for scope in resource.scope_profiles for own in scope.profiles):
            assert len(profile.profile_id) == 16
            assert min(profile.period, profile.period_type.type_strindex) > 0
            kind = profile.sample_type
            measure = _at(strings, kind.type_strindex), _at(strings, kind.unit_strindex)
            for sample in profile.samples:
                indices = _at(tables.stack_table, sample.stack_index).location_indices
                places = [_at(tables.location_table, index) for index in indices]
                functions = [_at(tables.function_table, p.lines[0].function_index) for p in places]
                names = tuple(_at(strings, function.name_strindex) for function in functions)
                kinds = tuple(attributes(place)["profile.frame.type"] for place in places)
                (value,), own = sample.values, labels | attributes(sample)
                yield Sample(*measure, value, names, kinds, own, profile.time_unix_nano)


def _pyroscope_samples(headers, query, body):
    assert (query["format"], int(query["from"]) < int(query["until"])) == ("pprof", True)
    _, tags = re.fullmatch(r"([\w./-]+)\{(.*)\}", query["name"], re.ASCII).groups()
    labels = dict(tag.split("=") for tag in tags.split(","))
    plain = gzip.decompress(body)
    assert len(plain) <= LARGEST
    profile = PprofProfile.FromString(plain)
    strings = profile.string_table
    assert (strings[0], bool(labels["service_name"])) == ("", True)
    assert min(profile.period, profile.period_type.type, profile.period_type.unit) > 0
    assert len(profile.sample) <= 16_000
    functions = {function.id: _at(strings, function.name) for function in profile.function}
    mappings = {mapping.id for mapping in profile.mapping if mapping.has_functions}
    names = {place.id: functions[place.line[0].function_id] for place in profile.location}
    assert 0 not in (*functions, *names)
    assert {place.mapping_id for place in profile.location} <= mappings
    for sample in profile.sample:
        own = labels | {_at(strings, label.key): _at(strings, label.str) for label in sample.label}
        assert len(own) <= 30
        for key, value in own.items():
            assert re.fullmatch(r"[a-zA-Z_]\w*", key, re.ASCII)
            assert 0 < len(value.encode()) <= 2048
        stack = tuple(names[id] for id in sample.location_id)
        for kind, value in zip(profile.sample_type, sample.value, strict=True):
            measure = _at(strings, kind.type), _at(strings, kind.unit)
            assert "-" not in measure[0]
            yield Sample(*measure, value, stack, (own["frame_kind"],), own, profile.time_nanos)


DECODERS = {"/v1development/profiles": _otlp_samples, "/ingest": _pyroscope_samples}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_POST(self):
        backend, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        path, _, query = self.path.partition("?")
        backend.calls.append((time.monotonic(), self.headers))
        try:
            samples = list(DECODERS[path](self.headers, dict(parse_qsl(query)), body))
        except Exception as error:
            backend.faults.append(error)
            samples = []
        status, headers, text = backend.answer(samples) or (200, {}, b"")
        if status in (200, None):
            backend.requests.append(samples)
        if status is None:  # the answer is lost
            self.close_connection = True
            return
        self.send_response(status)
        for name, value in {"Content-Length": len(text), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text)


class Backend(ThreadingHTTPServer):
    """A server that decodes each request.

    `answer` is given a request's samples, and may give a status, headers and a body.
    """

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        self.requests, self.calls, self.faults = [], [], []
        self.answer = lambda samples: None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, *_):
        """Ignores a broken connection, which a pusher that is killed leaves."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        assert not self.faults

    def samples(self, type="cpu"):
        """Lists the samples that it has taken. A request that came twice counts once."""
        distinct = {repr(request): request for request in self.requests}.values()
        return [sample for request in distinct for sample in request if sample.type == type]

    @property
    def repeats(self):
        return len(self.requests) - len({*map(repr, self.requests)})

    def by_leaf(self, type="cpu"):
        totals = Counter()
        for sample in self.samples(type):
            totals[sample.names[0]] += sample.value
        return totals
