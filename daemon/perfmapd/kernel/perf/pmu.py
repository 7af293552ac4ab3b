"""Turns an event's name, as perf spells it, into numbers for each PMU that counts it."""

import re
from pathlib import Path
from typing import NamedTuple

from perfmapd.config import suggest
from perfmapd.errors import UsageError
from perfmapd.kernel.system import parse_cpu_list

SYSFS = Path("/sys/bus/event_source/devices")
HARDWARE, SOFTWARE, CACHE, RAW = 0, 1, 3, 4
PMU_TYPE_SHIFT = 32
CLOCKS = (0, 1)  # among the software events
CYCLES = ("cycles", "cpu-cycles")

_HARDWARE_NAMES = {
    "cycles": 0, "cpu-cycles": 0, "instructions": 1, "cache-references": 2, "cache-misses": 3,
    "branches": 4, "branch-instructions": 4, "branch-misses": 5, "bus-cycles": 6,
    "stalled-cycles-frontend": 7, "idle-cycles-frontend": 7, "stalled-cycles-backend": 8,
    "idle-cycles-backend": 8, "ref-cycles": 9,
}  # fmt: skip
_SOFTWARE_NAMES = {
    "cpu-clock": 0, "task-clock": 1, "page-faults": 2, "faults": 2, "context-switches": 3, "cs": 3,
    "cpu-migrations": 4, "migrations": 4, "minor-faults": 5, "major-faults": 6,
    "alignment-faults": 7, "emulation-faults": 8,
}  # fmt: skip
_CACHES = ["L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node"]
_ACCESSES = [("loads", "load"), ("stores", "store"), ("prefetches", "prefetch")]
_CACHE_NAMES = {
    f"{cache}-{suffix}": number | access << 8 | missed << 16
    for number, cache in enumerate(_CACHES)
    for access, (plural, singular) in enumerate(_ACCESSES)
    for missed, suffix in enumerate([plural, f"{singular}-misses"])
}
_CONFIGS = ["config", "config1", "config2"]


class PmuEvent(NamedTuple):
    """An event's type and config on one PMU."""

    type: int
    config: tuple[int, ...]
    cpus: frozenset[int] | None = None  # None: on all of them

    def among(self, cpus: list[int]) -> list[int]:
        return [cpu for cpu in cpus if self.cpus is None or cpu in self.cpus]


class Event(NamedTuple):
    """An event as the user named it, with its form on each PMU that counts it."""

    name: str
    counters: list[PmuEvent]
    modifiers: str = ""

    @property
    def is_a_clock(self) -> bool:
        return self.counters[0].type == SOFTWARE and self.counters[0].config[0] in CLOCKS

    @property
    def is_cycles(self) -> bool:
        return self.name.partition(":")[0] in CYCLES


def parse_event(name: str) -> Event:
    if found := re.fullmatch(r"([^/]+)/([^/]*)/:?(\w*)", name):
        counters, modifiers = [_from_terms(name, found[1], found[2])], found[3]
    else:
        base, _, modifiers = name.partition(":")
        counters = _from_name(name, base)
    if not re.fullmatch("[ukp]*", modifiers) or modifiers.count("p") > 3:
        raise UsageError(
            f"the event {name} has a modifier that is not known.\n"
            "Use u for user code, k for the kernel, and up to three p for precision."
        )
    return Event(name, counters, modifiers)


def _from_name(name: str, base: str) -> list[PmuEvent]:
    if base in _SOFTWARE_NAMES:
        return [PmuEvent(SOFTWARE, (_SOFTWARE_NAMES[base], 0, 0))]
    if counter := _of_any_core(base):
        return [_on(core, counter) for core in _cores()] or [counter]
    aliases = sorted(path for path in SYSFS.glob("*/events/*") if "." not in path.name)
    if owners := [path.parent.parent.name for path in aliases if path.name == base]:
        return [_from_terms(name, owner, base) for owner in owners]
    known = [*_HARDWARE_NAMES, *_SOFTWARE_NAMES, *_CACHE_NAMES, *(path.name for path in aliases)]
    raise UsageError(
        f"there is no event {name}.\n{suggest(base, known)}"
        "Use a name such as cycles, instructions, cpu-clock or page-faults, rNNNN, or pmu/alias/."
    )


def _of_any_core(name: str) -> PmuEvent | None:
    for kind, names in ((HARDWARE, _HARDWARE_NAMES), (CACHE, _CACHE_NAMES)):
        if name in names:
            return PmuEvent(kind, (names[name], 0, 0))
    is_raw = re.fullmatch(r"r(0x)?[0-9a-fA-F]{1,16}", name)
    return PmuEvent(RAW, (int(name[1:], 16), 0, 0)) if is_raw else None


def _cores() -> list[Path]:
    """Finds the PMU of each kind of core. Each lists its CPUs, but on an x86 with one kind."""
    return sorted(path.parent for path in SYSFS.glob("*/cpus")) or [*SYSFS.glob("cpu")]


def _on(core: Path, counter: PmuEvent) -> PmuEvent:
    if counter.type == RAW:
        return PmuEvent(_type(core), counter.config, _cpus(core))
    choice = _type(core) << PMU_TYPE_SHIFT if len(_cores()) > 1 else 0
    return PmuEvent(counter.type, (choice | counter.config[0], 0, 0), _cpus(core))


def _type(pmu: Path) -> int:
    return int((pmu / "type").read_text())


def _cpus(pmu: Path) -> frozenset[int] | None:
    for file in (pmu / "cpus", pmu / "cpumask"):
        if file.exists():
            return frozenset(parse_cpu_list(file.read_text()))
    return None


def _from_terms(name: str, pmu_name: str, terms: str) -> PmuEvent:
    pmu = SYSFS / pmu_name
    pmus = sorted(path.name for path in SYSFS.glob("*"))
    if pmu_name not in pmus:
        raise UsageError(
            f"the event {name} names a PMU that this machine lacks.\n"
            f"{suggest(pmu_name, pmus)}It has: {', '.join(pmus)}."
        )
    aliases = {path.name: path for path in pmu.glob("events/*")}
    formats = {key: f"{key}:0-63" for key in _CONFIGS}
    formats |= {path.name: path.read_text() for path in pmu.glob("format/*")}
    if terms not in aliases and pmu in _cores() and (counter := _of_any_core(terms)):
        return _on(pmu, counter)
    values: dict[str, str] = {}
    for term in filter(None, map(str.strip, terms.split(","))):
        expanded = aliases[term].read_text() if term in aliases else term
        for part in expanded.split(","):
            key, equals, value = part.strip().partition("=")
            values[key] = value if equals else "1"
    configs = dict.fromkeys(_CONFIGS, 0)
    for key, value in values.items():
        if key not in formats:
            raise UsageError(
                f"the PMU {pmu_name} has no event or term {key}.\n"
                f"{suggest(key, [*aliases, *formats])}They are listed under {pmu}."
            )
        field, _, spans = formats[key].strip().partition(":")
        bits = parse_cpu_list(spans)
        number = int(value, 0) if re.fullmatch(r"0x[0-9a-fA-F]+|0|[1-9][0-9]{0,19}", value) else -1
        if field not in configs or not 0 <= number < 1 << len(bits):
            raise UsageError(
                f"in the event {name}, {key} cannot be {value}.\n"
                f"Give it a number of at most {len(bits)} bits: {key}=0x1."
            )
        for place, bit in enumerate(bits):
            configs[field] |= (number >> place & 1) << bit
    return PmuEvent(_type(pmu), tuple(configs.values()), _cpus(pmu))
