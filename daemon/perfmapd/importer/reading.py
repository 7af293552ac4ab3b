"""One pass through a perf.data's records."""

import struct
from collections.abc import Callable

from perfmapd.importer import sideband
from perfmapd.importer.attrs import CPU, TIME
from perfmapd.importer.container import Container
from perfmapd.importer.description import Description
from perfmapd.importer.losses import Losses
from perfmapd.importer.samples import SampleSorter
from perfmapd.importer.sideband import Sideband
from perfmapd.model.symbols.kernel_symbols import KSYMBOL_RECORD, trailer_at

_LOST, _THROTTLE, _SAMPLE, _LOST_SAMPLES, _FIRST_OF_PERFS, _FINISHED_ROUND = 2, 5, 9, 13, 64, 68
_SIDEBAND = (
    sideband.MMAP,
    sideband.MMAP2,
    sideband.COMM,
    sideband.FORK,
    sideband.EXIT,
    KSYMBOL_RECORD,
)
_WAS_FILTERED = 1 << 15
_LATEST_NS = 1 << 62
_UNTIMED_STEP_NS = 1000
_UNTIMED_START_NS = 10**9


class RecordPass:
    """Reads every record once, and hands it to the samples, the sideband or the losses."""

    def __init__(
        self, container: Container, description: Description, samples: SampleSorter
    ) -> None:
        self.samples, self.sideband = samples, Sideband(container.order)
        self._container, self._description = container, description
        self.losses = Losses()
        self._throttles = self._malformed = 0
        self._latest_ns = 0  # what has no time is put just after the last that had one

    @property
    def lost(self) -> dict[str, int]:
        return self.losses.counts() | {"throttled": self._throttles, "malformed": self._malformed}

    def run(self, progress: Callable[[str, float | None], None]) -> None:
        container, position = self._container, 0
        for kind, misc, body in container.records():
            try:
                if kind == _SAMPLE:
                    self._take_sample(misc, body)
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

    def _take_sample(self, misc: int, body: bytes) -> None:
        attr = self._description.of_sample(body)
        time_ns, cpu = (sample := attr.sample(body))[3:5]
        self.samples.add(attr, misc & 7, sample, time_ns := self._timed(time_ns))
        self.losses.on_sample(time_ns, cpu if attr.fields & CPU else None, len(body))

    def _take_loss(self, kind: int, body: bytes) -> None:
        order, layout = self._container.order, self._description.of_other(body)
        has_trailer = len(body) >= layout.trailer_bytes + (16 if kind == _LOST else 8)
        time_ns = layout.trailing(body, TIME) if has_trailer else None
        if kind == _LOST:
            id, count = struct.unpack_from(order + "QQ", body)
            cpu = layout.trailing(body, CPU) if has_trailer else None
            self.losses.on_lost(count, id, cpu, self._timed(time_ns))
            return
        (count,) = struct.unpack_from(order + "Q", body)
        if time_ns:  # the kernel's. Those that perf adds have no time
            self.losses.on_dropped(count)
        else:
            self.losses.on_total(count, self._description.named_by(body) if has_trailer else None)

    def _take(self, kind: int, misc: int, body: bytes) -> None:
        if kind in _SIDEBAND:
            if kind == KSYMBOL_RECORD:
                body = self._description.cut_after_trailer(body, trailer_at(body))
            time_ns = (attr := self._description.of_other(body)).trailing(body, TIME)
            if time_ns or (time_ns is None and self._latest_ns):
                time_ns = self._timed(time_ns)
            self.sideband.add(kind, misc, body[: len(body) - attr.trailer_bytes], time_ns or 0)
        elif kind == _FINISHED_ROUND:
            self.samples.end_round()
            self.losses.end_round()
        elif kind >= _FIRST_OF_PERFS:
            self._description.take(kind, misc, body)
        elif kind == _LOST or (kind == _LOST_SAMPLES and not misc & _WAS_FILTERED):
            self._take_loss(kind, body)
        elif kind == _THROTTLE:
            self._throttles += 1
