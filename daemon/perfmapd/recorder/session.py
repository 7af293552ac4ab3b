"""A run from start to end: takes what it needs, what fails soonest first, and gives it back."""

import errno
import gc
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
from perfmapd.errors import PerfmapdError, is_out_of_descriptors
from perfmapd.kernel import system
from perfmapd.kernel.perf import code_events
from perfmapd.kernel.perf.plan import make_plan
from perfmapd.kernel.probe import ProbeLoader
from perfmapd.recorder.description import describe, log_continuing, log_start
from perfmapd.recorder.recorder import Recorder
from perfmapd.recorder.settings import Settings, set_log_level
from perfmapd.recorder.signals import SignalWatch
from perfmapd.recorder.sources import open_sources
from perfmapd.recorder.targets.targets import choose_target
from perfmapd.service.listener import Inherited, Listener
from perfmapd.service.server import Server
from perfmapd.service.systemd import Manager
from perfmapd.store.binary_store import BinaryStore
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
    system.check_descriptors(_descriptors_needed(config), "recording")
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
        sources = open_sources(config, target, plan, loader, supervisor)
        setup = describe(config, sources)
        recorder = Recorder(config, sources, store, setup, supervisor)
        supervisor.start(
            lambda is_well: manager.beat(recorder.state, is_well), manager.beat_seconds
        )
        first = recorder.summary()

        def on_recording() -> None:
            if store.run > 1:
                log_continuing(directory, store.earlier_totals.samples)
            log_start(setup, sources.sampler, directory, listener.path)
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

    status = _exit_status(launch.wait(), signals.time_is_up) if launch else 0
    last = recorder.summary()
    before, after = first.totals.lost, last.totals.lost
    lost = {cause: count - before.get(cause, 0) for cause, count in after.items()}
    crashes, pid = last.totals.crashes - first.totals.crashes, launch.pid if launch else None
    return Outcome(status, directory, first.started_ns, lost, recorder.binary_store, crashes, pid)


def _descriptors_needed(config: Config) -> int:
    # For each CPU: three rings, the probe's eight outputs, map events, each event and its fallback.
    for_a_cpu = 12 + code_events.DESCRIPTORS_A_CPU + 2 * len(config.event) + 5 * config.data
    own = _OWN_DESCRIPTORS + (_FOR_WAITS if config.off_cpu else 0)
    return own + len(config.pid) + len(system.online_cpus()) * for_a_cpu


def _exit_status(code: int, time_is_up: bool) -> int:
    """Gives a command's status as a shell would. To be ended by --duration is no failure."""
    if time_is_up and code == -signal.SIGTERM:
        return 0
    return code if code >= 0 else 128 - code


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


def _explained(error: OSError | sqlite3.Error) -> PerfmapdError:
    """Turns the error that ended a run into a cause and a cure."""
    code = error.errno if isinstance(error, OSError) else None
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if is_out_of_descriptors(error):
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
