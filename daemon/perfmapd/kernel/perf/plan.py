"""Finds out, by trying, in what form the kernel will sample each event for us."""

import errno
import os
from dataclasses import dataclass, field, replace

from perfmapd.config import AUTO, Config
from perfmapd.errors import PerfmapdError
from perfmapd.kernel import system
from perfmapd.kernel.perf import pmu
from perfmapd.kernel.perf.data_plan import DataPlan, plan_data
from perfmapd.kernel.perf.stack_plan import LARGEST_USUAL_SIZE, StackPlan, plan_stacks
from perfmapd.kernel.perf.trial import EventSource, first_accepted, is_counting, refusal
from perfmapd.native.syscalls import Attributes, Field, Role

_SHORTEST_CLOCK_PERIOD_NS = 10_000  # the kernel silently takes this for anything less
_SERVICE_HZ, _TASK_HZ = 99, 999
_RATE_LIMIT = "kernel.perf_event_max_sample_rate"
_RATE_LIMIT_AT_BOOT = 100_000


@dataclass
class Plan:
    """The events that will be opened, in the forms that this kernel accepts."""

    cpus: list[int]
    samples_kernel: bool
    counts_lost: bool  # PERF_FORMAT_LOST, from Linux 6.0
    frequency: int | None = None
    is_per_thread: bool = False  # all its events are on the targets' own threads
    has_cycles: bool | None = None  # whether they are counted, if that has been tried
    data: DataPlan | None = None  # its sources are among these
    stacks: StackPlan | None = None  # for those that are unwound
    checks_stacks: bool = False  # so that frame pointers are believed only as far as rules allow
    # How much of a stack the probe copies: 0 to follow frame pointers, and None to take no stacks.
    probe_stack_size: int | None = None
    follows_switches: bool = False  # of the targets, since BPF cannot follow their waits
    sources: list[EventSource] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)  # what differs from what was asked

    @property
    def names(self) -> list[str]:
        """The events' names. A sample's event is an index into them."""
        return list(dict.fromkeys(source.event for source in self.sources))

    @property
    def timed_source(self) -> EventSource | None:
        """The clock whose unsampled time is measured."""
        return next((s for s in self.sources if s.attributes.fields & Field.SWITCHES), None)

    def attributes(self, role: Role) -> Attributes:
        return Attributes(
            role, exclude_kernel=not self.samples_kernel, counts_lost=self.counts_lost
        )

    def may_sample_cpus(self) -> bool:
        return not refusal(self.attributes(Role.RING), -1, self.cpus[0])


def make_plan(config: Config, has_probe: bool = True, has_cycles: bool | None = None) -> Plan:
    """Chooses the events for a configuration, by trying them on the kernel.

    With the probe, processes and commands are sampled by CPU-wide events that it filters.
    A thread's own event starts a new period in each child, and so misses the short ones. Where
    there is no other kind, a clock is preferred, since the time that it misses can be measured.
    `has_cycles` is an earlier plan's, since a run must keep to its events.
    """
    has_tasks = bool(config.pid or config.command)
    is_per_thread = has_tasks and not has_probe
    usual = "cpu-clock" if is_per_thread else "cycles"
    events = [pmu.parse_event(usual if name == AUTO else name) for name in config.event]
    cpus = system.online_cpus()
    simplest = Attributes(Role.MAPS, exclude_kernel=True)
    if code := refusal(simplest, 0, cpus[0]):
        raise _no_perf_events(code)
    plan = Plan(
        cpus,
        samples_kernel=not refusal(replace(simplest, exclude_kernel=False), 0, cpus[0]),
        counts_lost=not refusal(replace(simplest, counts_lost=True), 0, cpus[0]),
        is_per_thread=is_per_thread,
        has_cycles=has_cycles,
    )
    if not config.period:
        _set_frequency(plan, config.freq or (_TASK_HZ if has_tasks else _SERVICE_HZ))
    if not plan.samples_kernel:
        plan.notices.append(
            "time in the kernel is not sampled. That needs sudo, CAP_PERFMON or "
            "`sysctl kernel.perf_event_paranoid=1`"
        )
    for event in events:
        sources = _sources(plan, event, config)
        if event.is_cycles and plan.has_cycles is None:
            plan.has_cycles = any(map(is_counting, sources))
        if event.is_cycles and not plan.has_cycles:
            lack = "cycles are never counted" if sources else "no hardware PMU samples cycles"
            modifiers = event.modifiers.replace("p", "")
            event = pmu.parse_event(f"cpu-clock:{modifiers}" if modifiers else "cpu-clock")
            plan.notices.append(f"{lack} here, so cpu-clock is used")
            sources = _sources(plan, event, config)
        if not sources:
            raise PerfmapdError(
                f"this machine cannot sample the event {event.name}. A virtual machine often has "
                "no hardware PMU; some PMUs only count, and some are for root.\n"
                f"Use --event cpu-clock. {system.SEE_DOCTOR}"
            )
        if event.name in plan.names:
            continue
        if has_tasks and config.period != 1:  # with a period of 1, nothing is left over
            sources = _for_short_threads(plan, event, sources)
        plan.sources += sources
    if config.data:
        _add_data(plan, plan_data(config, _sampling(plan, config), cpus))
    plan.stacks = plan_stacks(config, plan.sources, plan.notices)
    plan.checks_stacks = config.call_graph not in ("fp", "none")
    if (has_probe or (config.off_cpu and plan.samples_kernel)) and config.call_graph != "none":
        size = config.stack_size or LARGEST_USUAL_SIZE
        plan.probe_stack_size = size if plan.checks_stacks else 0
    return plan


def _set_frequency(plan: Plan, wanted: int) -> None:
    """Keeps to the kernel's limit, which it lowers by itself when interrupts are slow."""
    highest = system.sysctl(_RATE_LIMIT) or wanted
    cure = f"`sysctl {_RATE_LIMIT}={wanted}`"
    if wanted > max(highest, _RATE_LIMIT_AT_BOOT):
        raise PerfmapdError(
            f"a rate of {wanted} Hz is above the kernel's limit of {highest} Hz.\n"
            f"Lower --freq, or raise the limit: {cure}."
        )
    plan.frequency = min(wanted, highest)
    if wanted > highest:
        plan.notices.append(
            f"sampling at {highest} Hz and not {wanted}, since the kernel's limit has been "
            f"lowered. To raise it: {cure}"
        )


def _for_short_threads(
    plan: Plan, event: pmu.Event, sources: list[EventSource]
) -> list[EventSource]:
    """Sets the sources up to sample threads that live less than a period, or to measure them."""
    if not plan.is_per_thread:
        return [source._replace(is_filtered=True) for source in sources]
    (first, *_), timed = sources, plan.timed_source
    is_narrowed = first.attributes.exclude_user or (
        first.attributes.exclude_kernel and plan.samples_kernel
    )
    if event.is_a_clock and not timed and not is_narrowed:
        attributes = replace(first.attributes, fields=first.attributes.fields | Field.SWITCHES)
        return [first._replace(attributes=attributes)]
    plan.notices.append(
        f"{event.name} misses processes that end within a period. With sudo and bcc it would not"
    )
    return sources


def _sampling(plan: Plan, config: Config) -> Attributes:
    return replace(
        plan.attributes(Role.SAMPLES),
        frequency=plan.frequency or 0,
        period=config.period or 0,
        fields=0 if config.call_graph == "none" else Field.CALL_CHAIN,
    )


def _add_data(plan: Plan, data: DataPlan) -> None:
    taken = plan.names
    sources = [s._replace(event=f"{s.event}:data") if s.event in taken else s for s in data.sources]
    plan.data = data._replace(sources=sources)
    plan.sources += sources
    plan.notices.append(f"data addresses come from {data.method}")
    if not data.has_physical:
        plan.notices.append(
            "physical addresses are not recorded. That needs root, with CAP_PERFMON"
        )


def _sources(plan: Plan, event: pmu.Event, config: Config) -> list[EventSource]:
    _check_period(event, config)
    only_user, only_kernel = (set(event.modifiers) - {"p"} == {mode} for mode in "uk")
    if only_kernel and not plan.samples_kernel:
        raise PerfmapdError(
            f"the event {event.name} samples the kernel, which is not allowed.\n{system.AS_ROOT}"
        )
    sources = []
    for counter in event.counters:
        cpus = counter.among(plan.cpus)
        wanted = replace(
            _sampling(plan, config),
            type=counter.type,
            config=counter.config,
            precise=event.modifiers.count("p"),
            exclude_user=only_kernel,
            exclude_kernel=only_user or not plan.samples_kernel,
        )
        if cpus and (attributes := _accepted(wanted, cpus[0])):
            sources.append(EventSource(event.name, attributes, cpus))
    left_out = sorted(set(plan.cpus).difference(*(source.cpus for source in sources)))
    if sources and left_out:
        plan.notices.append(f"CPUs {', '.join(map(str, left_out))} cannot sample {event.name}")
    return sources


def _accepted(wanted: Attributes, cpu: int) -> Attributes | None:
    forms = [wanted]
    if wanted.type in (pmu.HARDWARE, pmu.CACHE) and wanted.config[0] >> pmu.PMU_TYPE_SHIFT:
        # Before Linux 6.6, Arm takes no PMU type here, and picks the PMU by the CPU.
        forms.append(replace(wanted, config=(wanted.config[0] & 0xFFFFFFFF, 0, 0)))
    return first_accepted(forms, 0, cpu)


def _check_period(event: pmu.Event, config: Config) -> None:
    if config.period and event.is_a_clock and config.period < _SHORTEST_CLOCK_PERIOD_NS:
        raise PerfmapdError(
            f"the period of {event.name} is in nanoseconds, and {config.period} is below the "
            f"kernel's limit.\nUse --period {_SHORTEST_CLOCK_PERIOD_NS} or more, or --freq."
        )


def _no_perf_events(code: int) -> PerfmapdError:
    paranoid = system.sysctl("kernel.perf_event_paranoid")
    if paranoid is None or code == errno.ENOSYS:
        cause, cure = "this kernel or sandbox has none", "Use a kernel with CONFIG_PERF_EVENTS."
    elif code not in (errno.EACCES, errno.EPERM):
        cause, cure = os.strerror(code), "Stop other profilers, and try again."
    elif paranoid > 2 and not system.has_capability(system.CAP_SYS_ADMIN):
        cause = f"kernel.perf_event_paranoid is {paranoid}"
        cure = "Run with sudo, or `sudo sysctl kernel.perf_event_paranoid=2`."
    else:
        cause = "a seccomp filter or security module forbids it"
        cure = "In a container, add CAP_PERFMON and CAP_BPF."
    return PerfmapdError(f"cannot open perf events: {cause}.\n{cure} {system.SEE_DOCTOR}")
