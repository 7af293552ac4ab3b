"""Opens what a run's events come from: the rings, the BPF programs and the readers of runtimes."""

from functools import partial
from typing import NamedTuple

from perfmapd.config import Config
from perfmapd.errors import PerfmapdError
from perfmapd.kernel import system
from perfmapd.kernel.perf.plan import Plan, make_plan
from perfmapd.kernel.perf.sampler import SampleProgram, Sampler
from perfmapd.kernel.probe import BpfProgram, Probe, ProbeError, ProbeLoader
from perfmapd.native.drain import Drain
from perfmapd.native.runtimes.java_unwinder import JvmTable
from perfmapd.query.waits.notes import without_bpf
from perfmapd.recorder.targets.targets import Target
from perfmapd.recorder.waits.scanners import BpfScanner, Scanner, SwitchScanner, find_scheduler
from perfmapd.runtimes.java.reader import JavaReader
from perfmapd.runtimes.protocol import Runtime
from perfmapd.runtimes.python.reader import PythonReader
from perfmapd.workers.supervisor import Supervisor


class Sources(NamedTuple):
    """What is recorded, the events on it, and the drain that empties their rings."""

    target: Target
    drain: Drain
    sampler: Sampler
    probe: Probe | None
    runtimes: list[Runtime]
    scanner: Scanner | None  # of waits
    unmap_reason: str  # how the probe works, or why there is none
    python_problem: str | None  # why Python's frames are not read, and the cure
    has_map_stacks: bool


def open_sources(
    config: Config, target: Target, plan: Plan, loader: ProbeLoader | None, supervisor: Supervisor
) -> Sources:
    """Waits for the BPF programs, and opens the rings. Nothing is attached to the target yet.

    `plan` counts on the probe. If that cannot be loaded, the sampler gets another.
    """
    drain = Drain()
    scheduler = find_scheduler(system.read_kallsyms() if config.off_cpu else b"")
    probe, unmap_reason = _load_probe(config, loader)
    if not probe:
        plan = make_plan(config, has_probe=False)
    waits = _load_waits(config, loader, plan) if config.off_cpu else None
    reader, python_problem = _load_python_reader(config, loader)
    program = SampleProgram(probe.sample_program_fd, bool(reader)) if probe else None
    sampler = Sampler(plan, drain, config.ring_size, program)

    python = None
    if probe and reader:
        probe.pass_samples_to(reader, waits)
        python = PythonReader(reader, drain)
    java = _java_reader(config, plan, drain, reader, supervisor)
    runtimes: list[Runtime] = [python, java] if python else [java]

    scanner: Scanner | None = None
    if waits:
        scanner = BpfScanner(waits, drain, plan, scheduler, target.cgroup_fd, python, java)
    elif plan.follows_switches:
        scanner = SwitchScanner(drain, plan, scheduler)

    has_map_stacks = probe is not None and config.map_stacks and config.call_graph != "none"
    if probe:
        probe.send_to(sampler, target.cgroup_fd)
        if not has_map_stacks:
            probe.take_no_map_stacks()
    return Sources(
        target,
        drain,
        sampler,
        probe,
        runtimes,
        scanner,
        unmap_reason,
        python_problem,
        has_map_stacks,
    )


def _load_probe(config: Config, loader: ProbeLoader | None) -> tuple[Probe | None, str]:
    """Returns the probe and how it works, or why there is none."""
    if loader is None:
        return None, "procfs was asked for"
    try:
        probe = loader.result()
    except ProbeError as error:
        if config.unmap_source == "bcc":
            raise PerfmapdError(
                f"cannot load the unmap probe: {error}.\n"
                f"Or use --unmap-source auto, which does without. {system.SEE_DOCTOR}"
            ) from None
        return None, str(error)
    return probe, probe.description


def _load_waits(config: Config, loader: ProbeLoader | None, plan: Plan) -> BpfProgram | None:
    """Returns the program that follows waits or, where that will do, plans to follow switches."""
    try:
        if loader:
            return loader.next_program()
        why = "--unmap-source procfs leaves BPF out"
    except ProbeError as error:
        why = error.cause
    if not (config.pid or config.command):
        raise PerfmapdError(
            f"--off-cpu needs BPF for more than a process and its descendants, and {why}.\n"
            f"Name one with --pid, or record as root on Linux 5.15 or later. {system.SEE_DOCTOR}"
        )
    plan.follows_switches = True
    plan.notices.append(
        f"waits cannot be followed by BPF: {why}. {without_bpf(plan.samples_kernel)}"
    )
    return None


def _load_python_reader(
    config: Config, loader: ProbeLoader | None
) -> tuple[BpfProgram | None, str | None]:
    """Returns the program that reads Python's frames, or why there is none and the cure."""
    if config.call_graph == "none":
        return None, "--call-graph none takes no stacks. Record without it"
    if loader is None:
        return None, "they need the probe. Record without --unmap-source procfs"
    try:
        return loader.next_program(), None
    except ProbeError as error:
        return None, f"they need the probe, and {error.cause}. {error.cure or 'Record with sudo'}"


def _java_reader(
    config: Config, plan: Plan, drain: Drain, program: BpfProgram | None, supervisor: Supervisor
) -> JavaReader:
    table = None
    if program:
        table = JvmTable(program.fds["jvms"], plan.probe_stack_size or 0, bool(config.stack_size))
    return JavaReader(drain, table, partial(supervisor.note_failure, "JVM worker"))
