"""Where a run's events come from."""

from typing import NamedTuple

from perfmapd.kernel.perf.sampler import Sampler
from perfmapd.kernel.probe import Probe
from perfmapd.native.drain import Drain
from perfmapd.recorder.targets.targets import Target
from perfmapd.recorder.waits.scanners import Scanner
from perfmapd.runtimes.protocol import Runtime


class Sources(NamedTuple):
    """What is recorded, the events on it, and the drain that empties their rings."""

    target: Target
    drain: Drain
    sampler: Sampler
    probe: Probe | None
    runtimes: list[Runtime]
    scanner: Scanner | None  # of waits
