"""Serves io.perfmapd, on a thread for each connection. All but Status goes to an answerer."""

import os
import select
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from perfmapd.query.context import Context, Need, Viewer
from perfmapd.query.methods.status import Vitals, status
from perfmapd.service import varlink
from perfmapd.service.peers import Peer, Shares
from perfmapd.service.query_workers import Job, QueryWorkers
from perfmapd.service.relay import Relay
from perfmapd.service.varlink import Call, Parameters, RefusedError, VarlinkError, encode
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.recording import Recording
from perfmapd.store.summary import Summary
from perfmapd.symbols.elf import ElfNamer

STALL_SECONDS = 300.0  # for a client to take a reply, which a pager may be slow to
_LAST_WORDS_SECONDS = 2.0
_REFUSAL_SECONDS = 0.0002  # so that a flood of connections cannot take a whole core
_TIDY_MS = 10_000
_USERS_SHARE = 0.25  # of the time, for which one ordinary user may keep the recorder at work
_LARGEST_CHARGE_SECONDS = 2.0  # since a wait for a tracker that is behind is not their doing


class Live(Protocol):
    """The recorder, as a question sees it."""

    binary_store: BinaryStore

    def summary(self) -> Summary:
        """The counts as of now. Never waits, and nor does the next."""

    def vitals(self) -> Vitals: ...

    def catch_up(self, need: Need) -> tuple[Summary, str | None]:
        """Wait for the store to hold all up to now, with a fresh look at this user's processes.

        If it is slow to, give a note that says so.
        """


def _info() -> Parameters:
    from importlib.metadata import version  # slow to import, and seldom needed

    return {"vendor": "perfmapd", "product": "perfmapd", "version": version("perfmapd"), "url": ""}


def _uid_of(viewer: Viewer) -> int | None:
    return viewer.user[0] if viewer.user else None


class Server:
    def __init__(self, directory: Path, live: Live, access_group: int | None) -> None:
        self.access_group = access_group
        self._directory, self._live = directory, live
        self._shares, self._workers = Shares(), QueryWorkers(directory)
        self._over_fd = os.eventfd(0, os.EFD_CLOEXEC)  # readable once the recording is complete
        self._busy: set[threading.Thread] = set()
        text = Path(__file__).with_name("io.perfmapd.varlink").read_text()
        self._service = varlink.Service(text, _info)

    def start(self, listening: socket.socket) -> None:
        threading.Thread(target=self._accept, args=[listening], name="accept", daemon=True).start()

    def finish(self) -> None:
        """The recording is complete. Let those who are being answered hear the last of it."""
        os.eventfd_write(self._over_fd, 1)
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        for thread in list(self._busy):
            thread.join(max(deadline - time.monotonic(), 0))
        self._workers.close()

    def _accept(self, listening: socket.socket) -> None:
        listening.setblocking(False)
        poller = select.poll()
        for fd in (listening.fileno(), self._over_fd):
            poller.register(fd, select.POLLIN)
        while self._over_fd not in dict(poller.poll(_TIDY_MS)):
            self._workers.end_idle()
            try:
                self._admit(listening.accept()[0])
            except BlockingIOError:
                continue
            except (OSError, RuntimeError):
                time.sleep(0.1)  # for descriptors or threads to come free

    def _admit(self, connection: socket.socket) -> None:
        peer = Peer.of(connection)
        uid = _uid_of(peer.viewer(self.access_group))
        try:
            self._shares.admit(uid)
        except RefusedError as error:
            with connection, suppress(OSError):
                connection.send(encode(error.reply), socket.MSG_DONTWAIT)
            time.sleep(_REFUSAL_SECONDS)
            return
        try:
            threading.Thread(target=self._serve, args=[connection, peer, uid], daemon=True).start()
        except RuntimeError:
            self._shares.release(uid)
            raise

    def _serve(self, connection: socket.socket, peer: Peer, uid: int | None) -> None:
        try:
            with connection, suppress(OSError):
                try:
                    time.sleep(self._shares.spend(uid))
                    self._take_calls(connection, peer)
                except RefusedError as error:
                    connection.sendall(encode(error.reply))
        finally:
            self._shares.release(uid)

    def _take_calls(self, connection: socket.socket, peer: Peer) -> None:
        for message in varlink.messages(connection):
            uid = _uid_of(viewer := peer.viewer(self.access_group))
            time.sleep(self._shares.spend(uid))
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
        self._shares.spend(uid, min(seconds / _USERS_SHARE, _LARGEST_CHARGE_SECONDS))

    def _answer(self, connection: socket.socket, message: Parameters, viewer: Viewer) -> None:
        call = self._service.check(message)
        if not isinstance(call, Call):
            connection.sendall(encode({"parameters": call}))
        elif call.method == "Status":
            connection.sendall(encode({"parameters": self._status(viewer)}))
        else:
            with self._workers.channel(_uid_of(viewer)) as channel:
                catch_up = partial(self._catch_up, call, viewer)
                Relay(connection, channel, self._live.binary_store, self._over_fd).run(catch_up)

    def _status(self, viewer: Viewer) -> Parameters:
        with varlink.typed_errors(), Recording(self._directory) as recording:
            context = Context(recording, ElfNamer(), self._live.summary(), viewer=viewer)
            return dict(status(context, self._live.vitals()))

    def _catch_up(self, call: Call, viewer: Viewer) -> Job:
        time.sleep(self._shares.spend(uid := _uid_of(viewer), 0))
        asked_ns = time.monotonic_ns()
        wants_pfns = call.method == "Pages" and viewer.sees_physical
        is_of_a_map = call.method in ("Maps", "Resolve") and not (uid or call.parameters.get("at"))
        need = Need(call.parameters.get("pid"), uid, wants_pfns, is_of_a_map)
        summary, note = self._live.catch_up(need)
        self._charge(uid, (time.monotonic_ns() - asked_ns) / 1e9)
        if is_of_a_map and not note:  # it may be from a moment ago, if nothing has changed since
            asked_ns = min(asked_ns, summary.tracked_ns)
        return Job(*call, *viewer, summary.encode(), [note] if note else [], asked_ns)
