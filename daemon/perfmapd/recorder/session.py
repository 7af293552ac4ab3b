"""A run from start to end: takes what it needs, what fails soonest first, and gives it back."""

import errno
import gc
import os
import resource
import shutil
import signal
import sqlite3
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import structlog

from perfmapd import locations
from perfmapd.config import Config
from perfmapd.errors import PerfmapdError
from perfmapd.kernel import cgroup, pagemap, system
from perfmapd.kernel.perf import code_events
from perfmapd.kernel.perf.plan import Plan, make_plan
from perfmapd.kernel.perf.sampler import SampleProgram, Sampler
from perfmapd.kernel.probe import BpfProgram, Probe, ProbeError, ProbeLoader
from perfmapd.kernel.process_memory import yama_refusal
from perfmapd.model.units import WAIT_EVENTS, EventUnit, perf_event_units
from perfmapd.native.drain import Drain
from perfmapd.native.runtimes.java_unwinder import JvmTable
from perfmapd.query.waits.notes import without_bpf
from perfmapd.recorder.recorder import Recorder
from perfmapd.recorder.settings import Settings, set_log_level
from perfmapd.recorder.signals import SignalWatch
from perfmapd.recorder.sources import Sources
from perfmapd.recorder.targets.targets import choose_target
from perfmapd.recorder.waits.scanners import BpfScanner, Scanner, SwitchScanner, find_scheduler
from perfmapd.runtimes.java.reader import JavaReader
from perfmapd.runtimes.protocol import Runtime
from perfmapd.runtimes.python.reader import PythonReader
from perfmapd.service.listener import Inherited, Listener
from perfmapd.service.server import Server
from perfmapd.service.systemd import Manager
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.summary import Setup, Summary, TargetKind, fixed_fields
from perfmapd.store.writer import StoreWriter
from perfmapd.times import SECOND
from perfmapd.workers.loop import LoopWorker
from perfmapd.workers.supervisor import Importance, Supervisor

_OWN_DESCRIPTORS, _FOR_WAITS = 44, 30

log = structlog.get_logger()


class Outcome(NamedTuple):
    """How a run ended, and where its recording is."""

    exit_status: int
    directory: Path
    started_ns: int
    lost: dict[str, int]  # by this run
    binary_store: BinaryStore
    crashes: int  # in this run
    pid: int | None  # the command's


def record(
    config: Config,
    load: Callable[[], Config],
    signals: SignalWatch,
    manager: Manager,
    loader: ProbeLoader | None,
) -> Outcome:
    """Records until the run ends. `load` reads the config again, for a reload."""
    set_log_level(config.log_level)
    try:
        with ExitStack() as stack:
            return _record(config, load, signals, manager, loader, stack)
    except (OSError, sqlite3.Error) as error:
        raise _explained(error) from None


def _record(
    config: Config,
    load: Callable[[], Config],
    signals: SignalWatch,
    manager: Manager,
    loader: ProbeLoader | None,
    stack: ExitStack,
) -> Outcome:
    system.check_namespaces()
    # For each CPU: three rings, the probe's eight outputs, map events, each event and its fallback.
    for_a_cpu = 12 + code_events.DESCRIPTORS_A_CPU + 2 * len(config.event) + 5 * config.data
    needs = _OWN_DESCRIPTORS + _FOR_WAITS * config.off_cpu + len(system.online_cpus()) * for_a_cpu
    system.check_descriptors(needs + len(config.pid), "recording")
    plan = make_plan(config)
    target = choose_target(config, plan, signals.original_mask)
    if launch := target.launch:
        # If recording fails, a command that has begun is still seen through.
        stack.callback(launch.wait)
        stack.callback(launch.abandon)
    # After the fork, so that the command keeps the caller's limits.
    system.raise_limit(resource.RLIMIT_NOFILE)
    system.raise_limit(resource.RLIMIT_MEMLOCK)
    supervisor = Supervisor()
    stack.callback(supervisor.stop)
    settings = Settings(supervisor, config, load, manager)

    is_fresh = config.has_targets and not config.state_dir
    directory = locations.new_run() if is_fresh else config.state_dir or locations.STATE_DIR
    store = StoreWriter(directory)
    stack.callback(store.close)
    with ExitStack() as if_it_never_begins:
        if_it_never_begins.callback(store.discard_run)
        if is_fresh:
            if_it_never_begins.callback(shutil.rmtree, directory, ignore_errors=True)
        listener = Inherited(manager.socket) if manager.socket else _listen(config, directory)
        stack.callback(listener.close)
        drain = Drain()
        scheduler = find_scheduler(system.read_kallsyms() if config.off_cpu else b"")
        probe, reason = _load_probe(config, loader)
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
        scanner: Scanner | None = None
        if waits:
            scanner = BpfScanner(waits, drain, plan, scheduler, target.cgroup_fd, python, java)
        elif plan.follows_switches:
            scanner = SwitchScanner(drain, plan, scheduler)
        if probe:
            probe.send_to(sampler, target.cgroup_fd)
        if probe and not _wants_map_stacks(config):
            probe.take_no_map_stacks()
        runtimes: list[Runtime] = [python, java] if python else [java]
        sources = Sources(target, drain, sampler, probe, runtimes, scanner)
        setup = _describe(config, sources, reason)._replace(python_problem=python_problem)
        recorder = Recorder(config, sources, store, setup, supervisor)
        supervisor.start(
            lambda is_well: manager.beat(recorder.state, is_well), manager.beat_seconds
        )
        first = recorder.summary()

        def on_recording() -> None:
            if store.run > 1:
                _log_continuing(directory, store.earlier_totals.samples)
            _log_start(first, sampler, directory, listener.path)
            listener.publish()

        recorder.start(on_recording)
        if_it_never_begins.pop_all()

    server = Server(supervisor, directory, listener, recorder, settings.access_group)
    server.start()
    settings.start(recorder, server)
    if config.duration:
        signals.deadline = time.monotonic() + config.duration / SECOND
    take_signal = partial(signals.step, recorder.stop, settings.reload, launch)
    LoopWorker(supervisor, "signal handler", Importance.VITAL, take_signal).start()
    manager.ready()
    supervisor.alert()  # which gives systemd the first status
    _tune_interpreter()
    try:
        recorder.run()
    except (OSError, sqlite3.Error) as error:
        recorder.stop()
        if launch:
            log.error(f"recording has stopped ({error}). The command goes on")
        raise
    manager.stopping()
    recorder.finish()
    server.finish()
    supervisor.stop()

    code = launch.wait() if launch else 0
    if signals.time_is_up and code == -signal.SIGTERM:
        code = 0
    last = recorder.summary()
    before, after = first.totals.lost, last.totals.lost
    lost = {cause: count - before.get(cause, 0) for cause, count in after.items()}
    status = code if code >= 0 else 128 - code
    crashes, pid = last.totals.crashes - first.totals.crashes, launch.pid if launch else None
    return Outcome(status, directory, first.started_ns, lost, recorder.binary_store, crashes, pid)


def _tune_interpreter() -> None:
    # The binary opener needs the GIL for each of its system calls, and is racing an unlink.
    sys.setswitchinterval(0.001)
    gc.freeze()


def _listen(config: Config, directory: Path) -> Listener:
    if config.socket or not config.has_targets:
        return Listener(config.socket or locations.SOCKET)
    own = directory / locations.SOCKET_NAME
    if config.state_dir:
        with suppress(PerfmapdError):  # it is the service's, or root's
            return Listener(locations.SOCKET, spare=own)
    return Listener(own)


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


def _wants_map_stacks(config: Config) -> bool:
    return config.map_stacks and config.call_graph != "none"


def _describe(config: Config, sources: Sources, reason: str) -> Setup:
    target, _, sampler, probe, _, scanner = sources
    wait_units = dict.fromkeys(WAIT_EVENTS if scanner else (), EventUnit.NANOSECONDS)
    machine, plan, stacks = os.uname(), sampler.plan, sampler.stacks
    setup = Setup(
        host=machine.nodename,
        boot_id=system.boot_id(),
        architecture=machine.machine,
        kernel=machine.release,
        target_kind=target.kind,
        target=target.description,
        cgroup=target.cgroup.name if target.cgroup else None,
        events=plan.names,
        event_units=perf_event_units(plan.names) | wait_units,
        frequency=plan.frequency,
        period=config.period,
        call_graph="dwarf" if stacks else "none" if config.call_graph == "none" else "fp",
        stack_size=stacks.size if stacks else None,
        samples_kernel=plan.samples_kernel,
        unmap_source="bcc" if probe else "procfs",
        unmap_hook=probe.hook if probe else None,
        unmap_reason=reason,
        page_size=system.PAGE_SIZE,
        measures_unsampled=plan.timed_source is not None,
        reports_crashes=probe is not None,
        has_map_stacks=probe is not None and _wants_map_stacks(config),
        wait_source=scanner.source if scanner else None,
        debug_dirs=tuple(map(os.path.abspath, config.debug_dir)),
        fixed=fixed_fields(system.fixed_mappings()),
    )
    if not (data := plan.data):
        return setup
    return setup._replace(
        data_events=list(dict.fromkeys(source.event for source in data.sources)),
        data_method=data.method,
        data_period=config.data_period,
        has_physical=data.has_physical,
        zones=pagemap.zones() if data.has_physical else (),
    )


def _log_continuing(directory: Path, samples: int) -> None:
    log.info(
        f"continuing the recording in {directory}, which has {samples} samples already. Answers "
        "include them, unless you give --since. For a new recording, name another --state-dir"
    )


def _log_start(summary: Summary, sampler: Sampler, directory: Path, socket: Path) -> None:
    setup = summary.setup
    for notice in sampler.plan.notices:
        log.info(notice)
    if not setup.unmap_hook:
        log.info(
            f"there is no unmap probe: {setup.unmap_reason}. Unmaps are inferred from /proc, so "
            "`maps` may show memory that has just gone, and is marked inexact"
        )
    if refusal := yama_refusal(is_of_descendants=setup.target_kind == TargetKind.COMMAND):
        log.warning(". To cure that, ".join(refusal))
    if setup.target_kind == TargetKind.MACHINE and not cgroup.is_mounted():
        log.warning(
            "cgroup v2 is not mounted, so no process has a cgroup, unit or container. "
            f"To cure that, {cgroup.V2_CURE}"
        )
    if sampler.plan.stacks and not sampler.stacks:
        log.warning(
            "stacks follow frame pointers, since the rings are too small for copies of them. "
            "Raise --ring-size or `ulimit -l`, or lower --stack-size"
        )
    if sampler.rings_were_shrunk:
        log.info(
            "the locked-memory limit leaves small rings, which overflow sooner: see `ulimit -l`"
        )
    log.info(
        f"recording {setup.target}",
        socket=socket,
        read=locations.reading_command(directory),
    )


def _explained(error: OSError | sqlite3.Error) -> PerfmapdError:
    code = error.errno if isinstance(error, OSError) else None
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if code in (errno.EMFILE, errno.ENFILE):
        return PerfmapdError(
            f"there are too few file descriptors: the limit is {limit}.\n"
            f"Raise it: `ulimit -n {max(4 * limit, 1024)}`."
        )
    if isinstance(error, sqlite3.Error) or code in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        return PerfmapdError(
            f"cannot store the recording: {error}. What was stored before still opens.\n"
            "Free some space, or name a directory on another disk with --state-dir."
        )
    # An errno alone does not say which of many calls has failed.
    calls = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    where = " < ".join(name for name in calls[:-4:-1] if name != "checked")
    return PerfmapdError(f"cannot record: {error}, in {where}.\n{system.SEE_DOCTOR}")
