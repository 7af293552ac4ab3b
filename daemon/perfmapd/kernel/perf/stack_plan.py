"""Decides which events copy the user's stack for unwinding, how much of it, and into what rings."""

from dataclasses import replace
from typing import NamedTuple, Self

from perfmapd.config import Config
from perfmapd.errors import PerfmapdError
from perfmapd.kernel.perf import pmu
from perfmapd.kernel.perf.trial import EventSource, refusal
from perfmapd.native.syscalls import Attributes, Field
from perfmapd.times import SECOND

_FASTEST_UNASKED = 25_000  # samples a second on one CPU, like the other rates
_MAX_CYCLES, _MAX_FAULTS = 4_000_000_000, 1_000_000
LARGEST_USUAL_SIZE = 32 << 10
_SIZES_BY_RATE = ((1_000, LARGEST_USUAL_SIZE), (5_000, 16 << 10))
_MIN_SIZE = 8 << 10
_USUAL_SAMPLES, _MIN_SAMPLES = 32, 8  # that a ring holds
_RING_SECONDS, _SAFE_SECONDS = 0.5, 0.25  # likewise
_LARGEST_RING, _ALL_RINGS = 16 << 20, 64 << 20
_MIN_SHARE = 1 << 20  # of each CPU, however many they are: _USUAL_SAMPLES of the largest size


class StackPlan(NamedTuple):
    """How much of the stack each sample copies, and how many samples a CPU may take a second."""

    size: int  # of each copy
    rate: float
    is_size_fixed: bool

    def ring_size(self, cpu_count: int) -> int:
        wanted = 1 << int(self.size * max(self.rate * _RING_SECONDS, _USUAL_SAMPLES)).bit_length()
        share = 1 << (_ALL_RINGS // cpu_count).bit_length() - 1
        return min(wanted, _LARGEST_RING, max(share, _MIN_SHARE))

    def fitted_to(self, ring_size: int) -> Self | None:
        """Shrinks the copies to suit a ring. Returns None if it cannot hold enough of them."""
        size = self.size
        if not self.is_size_fixed:
            size = min(size, max(ring_size // _USUAL_SAMPLES, _MIN_SIZE))
        return self._replace(size=size) if ring_size >= _MIN_SAMPLES * size else None

    def may_overflow(self, ring_size: int) -> bool:
        return self.size * self.rate * _SAFE_SECONDS > ring_size

    def applied_to(self, attributes: Attributes) -> Attributes:
        return replace(attributes, fields=attributes.fields | Field.STACK, stack_bytes=self.size)


def _highest_rate(attributes: Attributes) -> float:
    if attributes.frequency:
        return attributes.frequency
    if attributes.type != pmu.SOFTWARE:
        return _MAX_CYCLES / attributes.period
    is_clock = attributes.config[0] in pmu.CLOCKS
    return (SECOND if is_clock else _MAX_FAULTS) / attributes.period


def plan_stacks(config: Config, sources: list[EventSource], notices: list[str]) -> StackPlan | None:
    """Marks the sources that are to be unwound, and sizes their copies. None if none is."""
    is_asked = config.call_graph == "dwarf"
    if config.call_graph in ("fp", "none"):
        if config.stack_size:
            notices.append("--stack-size has no effect without --call-graph dwarf")
        return None
    rates: dict[str, float] = {}
    for index, source in enumerate(sources):
        rate = _highest_rate(source.attributes)
        trial = StackPlan(_MIN_SIZE, rate, False).applied_to(source.attributes)
        if not is_asked and rate > _FASTEST_UNASKED:
            why = "it may fire too often to unwind, unless you ask with --call-graph dwarf"
        elif refusal(trial, 0, source.cpus[0], source.leader):
            why = "this machine cannot copy the stack for it"
        else:
            sources[index], rates[source.event] = source._replace(is_unwound=True), rate
            continue
        if (notice := f"the stacks of {source.event} follow frame pointers: {why}") not in notices:
            notices.append(notice)
    if not rates and is_asked:
        raise PerfmapdError(
            "this machine cannot copy stacks with these events, which --call-graph dwarf needs.\n"
            "Use --call-graph fp."
        )
    rate = sum(rates.values())
    usual = next((size for limit, size in _SIZES_BY_RATE if rate <= limit), _MIN_SIZE)
    return StackPlan(config.stack_size or usual, rate, bool(config.stack_size)) if rates else None
