"""One pass through a perf.data's records."""

import struct
from collections import Counter
from collections.abc import Callable

from perfmapd.importer import sideband
from perfmapd.importer.container import Container
from perfmapd.importer.description import Description
from perfmapd.importer.samples import Samples
from perfmapd.importer.sideband import Sideband

_LOST, _THROTTLE, _SAMPLE, _LOST_SAMPLES, _FIRST_OF_PERFS, _FINISHED_ROUND = 2, 5, 9, 13, 64, 68
_SIDEBAND = (sideband.MMAP, sideband.MMAP2, sideband.COMM, sideband.FORK, sideband.EXIT)
_WAS_FILTERED = 1 << 15
_LATEST_NS = 1 << 62
_UNTIMED_STEP_NS = 1000
_UNTIMED_START_NS = 10**9


class Reading:
    def __init__(self, container: Container, description: Description, samples_fd: int) -> None:
        self.samples, self.sideband = Samples(samples_fd), Sideband(container.order)
        self._container, self._description = container, description
        self._counts: Counter[int] = Counter()  # of what was lost, by the kind of record that told
        self._malformed = 0
        self._latest_ns = 0  # what has no time is put just after the last that had one

    @property
    def lost(self) -> dict[str, int]:
        """perf 6.1 and later tell of the same loss in both ways."""
        return {
            "sample_ring": min(max(self._counts[_LOST], self._counts[_LOST_SAMPLES]), 2**62),
            "throttled": self._counts[_THROTTLE],
            "malformed": self._malformed,
        }

    def run(self, progress: Callable[[str, float | None], None]) -> None:
        container, position = self._container, 0
        for kind, misc, body in container.records():
            try:
                if kind == _SAMPLE:
                    sample = (attr := self._description.of_sample(body)).sample(body)
                    self.samples.add(attr, misc & 7, sample, self._timed(sample[3]))
                else:
                    self._take(kind, misc, body)
            except struct.error:
                self._malformed += 1
            if position != container.position:
                position = container.position
                progress("Reading", position / container.size if container.size else None)
        self.samples.finish()

    def _timed(self, time_ns: int | None) -> int:
        if not time_ns or time_ns >= _LATEST_NS:
            time_ns = (self._latest_ns or _UNTIMED_START_NS) + _UNTIMED_STEP_NS
        self._latest_ns = time_ns
        return time_ns

    def _take(self, kind: int, misc: int, body: bytes) -> None:
        order = self._container.order
        if kind in _SIDEBAND:
            time_ns = (attr := self._description.of_other(body)).time_of(body)
            if time_ns or (time_ns is None and self._latest_ns):
                time_ns = self._timed(time_ns)
            self.sideband.add(kind, misc, body[: len(body) - attr.trailer_bytes], time_ns or 0)
        elif kind == _FINISHED_ROUND:
            self.samples.end_round()
        elif kind >= _FIRST_OF_PERFS:
            self._description.take(kind, misc, body)
        elif kind == _LOST:
            self._counts[kind] += struct.unpack_from(order + "8xQ", body)[0]
        elif kind == _LOST_SAMPLES and not misc & _WAS_FILTERED:
            self._counts[kind] += struct.unpack_from(order + "Q", body)[0]
        elif kind == _THROTTLE:
            self._counts[kind] += 1
