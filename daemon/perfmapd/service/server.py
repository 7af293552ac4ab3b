"""Serves io.perfmapd, on a thread for each connection. All but Status goes to a query worker."""

import os
import select
import socket
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from perfmapd.errors import describe_os_error, is_out_of_descriptors
from perfmapd.model.units import WAIT_EVENTS
from perfmapd.query.context import Need, Viewer
from perfmapd.query.methods.status import Vitals, status_row
from perfmapd.service import varlink
from perfmapd.service.listener import Inherited, Listener
from perfmapd.service.peers import Peer, Quotas
from perfmapd.service.query_messages import Job
from perfmapd.service.query_workers import NAME, QueryWorkers
from perfmapd.service.relay import Relay
from perfmapd.service.status_reader import StatusReader
from perfmapd.service.varlink import Call, Parameters, RefusedError, VarlinkError, encode
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.summary import Summary
from perfmapd.workers import heartbeat
from perfmapd.workers.loop import LoopWorker
from perfmapd.workers.supervisor import Importance, Supervisor

STALL_SECONDS = 300.0  # for a client to take a reply, which a pager may be slow to
_GRACE_SECONDS = 2.0
_REFUSAL_SECONDS = 0.0002  # so that a flood of connections cannot take a whole core
_TIDY_MS = 10_000
_NAME = "socket server"
_USERS_SHARE = 0.25  # of the time, for which one ordinary user may keep the recorder at work
_LARGEST_CHARGE_SECONDS = 2.0  # since a wait for a tracker that is behind is not their doing


class Live(Protocol):
    """The recorder, as a query sees it."""

    binary_store: BinaryStore

    def summary(self) -> Summary:
        """Returns the counts as of now. It never waits, and nor does `vitals`."""

    def vitals(self) -> Vitals: ...

    def catch_up(self, need: Need) -> tuple[Summary, str | None]:
        """Waits for the store to hold all up to now, with this user's processes read afresh.

        If it is slow to, it gives a note that says so.
        """


def _uid_of(viewer: Viewer) -> int | None:
    return viewer.user[0] if viewer.user else None


class Server:
    """Accepts connections on a worker's thread. `access_group` may be changed at any time."""

    def __init__(
        self,
        supervisor: Supervisor,
        directory: Path,
        listener: Listener | Inherited,
        live: Live,
        access_group: int | None,
    ) -> None:
        self.access_group = access_group
        self._supervisor, self._listener, self._live = supervisor, listener, live
        self._directory = directory.absolute()
        self._quotas, self._workers = Quotas(), QueryWorkers(supervisor, directory)
        self._status_reader = StatusReader(supervisor, directory, live.summary())
        self._acceptor = LoopWorker(supervisor, _NAME, Importance.VITAL, self._accept)
        self._over_fd = os.eventfd(0, os.EFD_CLOEXEC)  # readable once the recording is complete
        # Given up at the descriptor limit, so that `status` can still say what is wrong.
        self._spare_fds = [os.dup(self._over_fd)]
        self._busy: set[threading.Thread] = set()
        self._service = varlink.interface()

    def start(self) -> None:
        self._status_reader.start()
        self._acceptor.start()

    def finish(self) -> None:
        """Stops listening, and gives the queries that are under way a moment to end."""
        self._acceptor.stop()
        self._listener.close()
        os.eventfd_write(self._over_fd, 1)
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in list(self._busy):
            thread.join(max(deadline - time.monotonic(), 0))
        self._workers.close()

    def _accept(self) -> None:
        listening, poller = self._listener.socket, select.poll()
        listening.setblocking(False)
        for fd in (listening.fileno(), self._over_fd):
            poller.register(fd, select.POLLIN)
        with heartbeat.waiting():
            ready = dict(poller.poll(_TIDY_MS))
        if self._over_fd in ready:
            return
        self._workers.end_idle()
        if not ready:
            self._listener.restore_if_deleted()
            return
        try:
            self._spare_fds = self._spare_fds or [os.dup(self._over_fd)]
            connection, _ = listening.accept()
        except BlockingIOError:
            return
        except OSError as error:
            if not is_out_of_descriptors(error):
                raise
            while self._spare_fds:
                os.close(self._spare_fds.pop())
            connection, _ = listening.accept()
        self._admit(connection)

    def _admit(self, connection: socket.socket) -> None:
        peer = Peer.of(connection)
        uid = _uid_of(peer.viewer(self.access_group))
        try:
            self._quotas.admit(uid)
        except RefusedError as error:
            with connection, suppress(OSError):
                connection.send(encode(error.reply), socket.MSG_DONTWAIT)
            time.sleep(_REFUSAL_SECONDS)
            return
        try:
            threading.Thread(target=self._serve, args=[connection, peer, uid], daemon=True).start()
        except RuntimeError:
            self._quotas.release(uid)
            raise

    def _serve(self, connection: socket.socket, peer: Peer, uid: int | None) -> None:
        try:
            with self._supervisor.guard(_NAME), connection, suppress(OSError):
                try:
                    time.sleep(self._quotas.spend(uid))
                    self._take_calls(connection, peer)
                except RefusedError as error:
                    connection.sendall(encode(error.reply))
        finally:
            self._quotas.release(uid)

    def _take_calls(self, connection: socket.socket, peer: Peer) -> None:
        for message in varlink.messages(connection):
            uid = _uid_of(viewer := peer.viewer(self.access_group))
            time.sleep(self._quotas.spend(uid))
            connection.settimeout(STALL_SECONDS)
            began = time.thread_time()
            self._busy.add(threading.current_thread())
            try:
                if not (call := varlink.parse(message)):
                    return
                if not call.get("oneway"):
                    self._answer(connection, call, viewer)
            except RefusedError:
                raise
            except VarlinkError as error:
                connection.sendall(encode(error.reply))
            finally:
                self._busy.discard(threading.current_thread())
                self._charge(uid, time.thread_time() - began)

    def _charge(self, uid: int | None, seconds: float) -> None:
        self._quotas.spend(uid, min(seconds / _USERS_SHARE, _LARGEST_CHARGE_SECONDS))

    def _answer(self, connection: socket.socket, message: Parameters, viewer: Viewer) -> None:
        call = self._service.check(message)
        if not isinstance(call, Call):
            connection.sendall(encode({"parameters": call}))
        elif call.method == "Status":
            connection.sendall(encode({"parameters": self._status(viewer)}))
        else:
            self._relay(connection, call, viewer)

    def _relay(self, connection: socket.socket, call: Call, viewer: Viewer) -> None:
        with ExitStack() as stack:
            try:
                channel = stack.enter_context(self._workers.channel(_uid_of(viewer)))
            except OSError as error:
                self._supervisor.note_failure(NAME, error)
                message = (
                    f"the recorder cannot start a process to answer: {describe_os_error(error)}.\n"
                    "Try again, or read the recording with --state-dir."
                )
                raise VarlinkError("io.perfmapd.Failed", message=message) from None
            binary_store = self._live.binary_store
            relay = Relay(self._supervisor, connection, channel, binary_store, self._over_fd)
            relay.run(partial(self._catch_up, call, viewer))

    def _status(self, viewer: Viewer) -> Parameters:
        inventory, is_fresh = self._status_reader.read()
        vitals = self._live.vitals()
        if not is_fresh:
            stalled = sorted({*vitals.stalled_workers, self._status_reader.name})
            vitals = vitals._replace(stalled_workers=stalled)
        summary = self._live.summary()
        return dict(status_row(self._directory, summary, inventory, viewer, True, vitals))

    def _catch_up(self, call: Call, viewer: Viewer) -> Job:
        """Waits for the recorder to store what a call needs, and makes the job for a worker."""
        time.sleep(self._quotas.spend(uid := _uid_of(viewer), 0))
        asked_ns = time.monotonic_ns()
        wants_pfns = call.method == "Pages" and viewer.sees_physical
        is_of_a_map = call.method in ("Maps", "Resolve") and not (uid or call.parameters.get("at"))
        is_of_stacks = call.method in ("Samples", "Report", "Profile", "Annotate", "Load")
        wants_waits = call.method == "Waits" or (
            is_of_stacks and call.parameters.get("event") in WAIT_EVENTS
        )
        need = Need(call.parameters.get("pid"), uid, wants_pfns, is_of_a_map, wants_waits)
        summary, note = self._live.catch_up(need)
        self._charge(uid, (time.monotonic_ns() - asked_ns) / 1e9)
        if is_of_a_map and not note:  # it may be from a moment ago, if nothing has changed since
            asked_ns = min(asked_ns, summary.tracked_ns)
        return Job(*call, *viewer, summary.encode(), note, asked_ns)
