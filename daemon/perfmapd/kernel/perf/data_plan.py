"""Chooses the events that sample data addresses: faults, and loads and stores if a PMU can."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from perfmapd.config import Config
from perfmapd.errors import PerfmapdError
from perfmapd.kernel import system
from perfmapd.kernel.perf import pmu
from perfmapd.kernel.perf.trial import EventSource, first_accepted, refusal
from perfmapd.native.syscalls import Attributes, Field

_FAULTS = "page-faults"
_MIN_LATENCY = 30  # cycles. Intel counts only the loads that take longer
_IBS_GRAIN = 16  # its periods are multiples of this


class DataPlan(NamedTuple):
    """The events that sample data addresses, and a phrase that describes them."""

    sources: list[EventSource]
    method: str
    has_physical: bool


class _Precise(NamedTuple):
    method: str
    name: str
    counter: pmu.PmuEvent
    leader: pmu.PmuEvent | None = None


def plan_data(config: Config, sampling: Attributes, cpus: list[int]) -> DataPlan:
    """Chooses the data events. `sampling` has the rate and the stacks that were asked for."""
    fields = sampling.fields | Field.DATA
    base = replace(sampling, type=pmu.SOFTWARE, frequency=0, period=config.data_period)
    # Only root is shown physical addresses, so nobody else's recording holds any.
    extras = [Field.PAGE_SIZE, Field.PHYSICAL] if os.geteuid() == 0 else [Field.PAGE_SIZE]
    for extra in extras:
        if not refusal(replace(base, fields=fields | extra), 0, cpus[0]):
            fields |= extra
    # `page-faults` itself fires before the page is there. These two fire once it is.
    sources = [
        EventSource(
            _FAULTS, replace(base, config=_counter(name).config, fields=fields | extra), cpus
        )
        for name, extra in (("minor-faults", 0), ("major-faults", Field.MAJOR))
    ]
    if code := refusal(sources[0].attributes, 0, cpus[0]):
        raise PerfmapdError(
            f"cannot sample page faults: {os.strerror(code)}.\n"
            f"Leave --data out. {system.SEE_DOCTOR}"
        )
    precise = replace(sampling, fields=fields | Field.COST)
    # Older kernels have IBS for a CPU, and not for a task.
    pid = 0 if config.pid or config.command else -1
    method = "page faults alone, since no PMU here samples loads and stores for us"
    for event in _precise_events():
        if source := _precise_source(event, precise, pid, cpus):
            sources.append(source)
            method = f"page faults, and loads and stores by {event.method}"
    return DataPlan(sources, method, bool(fields & Field.PHYSICAL))


def _counter(name: str) -> pmu.PmuEvent:
    return pmu.parse_event(name).counters[0]


def _precise_events() -> Iterator[_Precise]:
    for core in sorted(pmu.SYSFS.glob("cpu*")):
        has = {path.name for path in (*core.glob("events/*"), *core.glob("format/*"))}
        if {"mem-loads", "ldlat"} <= has:
            # From Sapphire Rapids on, a load's source is known only beside this other event.
            leader = _counter(f"{core.name}/mem-loads-aux/") if "mem-loads-aux" in has else None
            loads = _counter(f"{core.name}/mem-loads,ldlat={_MIN_LATENCY}/")
            yield _Precise("Intel PEBS", "mem-loads", loads, leader)
            if "mem-stores" in has:
                yield _Precise("Intel PEBS", "mem-stores", _counter(f"{core.name}/mem-stores/"))
    # Before Linux 6.1 IBS gave no data address.
    if (pmu.SYSFS / "ibs_op").exists() and system.kernel_version() >= (6, 1):
        # From 6.14 it can leave the kernel out, as it must for an ordinary user, if it is asked to.
        terms = "swfilt" if (pmu.SYSFS / "ibs_op/format/swfilt").exists() else ""
        yield _Precise("AMD IBS", "mem-ops", _counter(f"ibs_op/{terms}/"))


def _precise_source(
    event: _Precise, base: Attributes, pid: int, cpus: list[int]
) -> EventSource | None:
    counter, leader = event.counter, None
    cpus = counter.among(cpus)
    wanted = replace(base, type=counter.type, config=counter.config)
    user_only = replace(wanted, exclude_kernel=True)
    if event.name == "mem-ops":
        period = wanted.period + -wanted.period % _IBS_GRAIN
        forms = [replace(form, period=period) for form in (user_only, wanted)]
    else:
        forms = [replace(user_only, precise=precise) for precise in (3, 2, 1)]
    if event.leader:
        leader = replace(user_only, config=event.leader.config, frequency=0, period=0, fields=0)
    attributes = first_accepted(forms, pid, cpus[0], leader) if cpus else None
    return EventSource(event.name, attributes, cpus, leader) if attributes else None
