"""Describes a run as it begins: in the setup that each segment stores, and in the log."""

import os
from pathlib import Path

import structlog

from perfmapd import locations
from perfmapd.config import Config
from perfmapd.kernel import cgroup, pagemap, system
from perfmapd.kernel.perf.sampler import Sampler
from perfmapd.kernel.process_memory import yama_refusal
from perfmapd.model.units import WAIT_EVENTS, EventUnit, perf_event_units
from perfmapd.recorder.sources import Sources
from perfmapd.store.summary import Setup, TargetKind, fixed_fields

log = structlog.get_logger()


def describe(config: Config, sources: Sources) -> Setup:
    """Gives what a reader of the recording must know of how it was made."""
    target, sampler = sources.target, sources.sampler
    probe, scanner = sources.probe, sources.scanner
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
        unmap_reason=sources.unmap_reason,
        page_size=system.PAGE_SIZE,
        measures_unsampled=plan.timed_source is not None,
        reports_crashes=probe is not None,
        has_map_stacks=sources.has_map_stacks,
        python_problem=sources.python_problem,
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


def log_continuing(directory: Path, samples: int) -> None:
    log.info(
        f"continuing the recording in {directory}, which has {samples} samples already. Answers "
        "include them, unless you give --since. For a new recording, name another --state-dir"
    )


def log_start(setup: Setup, sampler: Sampler, directory: Path, socket: Path) -> None:
    """Logs all that differs from what was asked for, and then where the recording is."""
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
    if sampler.rings.were_shrunk:
        log.info(
            "the locked-memory limit leaves small rings, which overflow sooner: see `ulimit -l`"
        )
    log.info(
        f"recording {setup.target}",
        socket=socket,
        read=locations.reading_command(directory),
    )
