"""Carries one query to its query worker, and the replies back to the client."""

import json
import os
import select
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from perfmapd.open_file import OpenFile
from perfmapd.service.query_messages import FAULT, KEEP, LAST, Job
from perfmapd.service.query_workers import NAME, QueryChannel
from perfmapd.service.varlink import VarlinkError
from perfmapd.store.binary_store import BinaryStore, OverQuotaError
from perfmapd.store.copies import ChangedError
from perfmapd.store.summary import Summary
from perfmapd.workers.polling import readable
from perfmapd.workers.supervisor import Supervisor

_RECHECK_SECONDS = 0.4
_PING_SECONDS = 1.0
_DIED = "the process that was answering ended, perhaps for lack of memory.\nAsk about less time."
_STUCK = "the process that was answering was stuck, and has been replaced.\nAsk again."
_STOPPED = "the recorder stopped before it had answered.\nAsk again, with --state-dir."


class Relay:
    """Relays one query. `over_fd` becomes readable when the recording is complete."""

    def __init__(
        self,
        supervisor: Supervisor,
        client: socket.socket,
        channel: QueryChannel,
        binary_store: BinaryStore,
        over_fd: int,
    ) -> None:
        self._supervisor, self._client = supervisor, client
        self._channel, self._end_if_stuck = channel
        self._binary_store, self._over_fd = binary_store, over_fd
        self._fds: list[int] = []  # that have come, and have yet to be taken

    def run(self, catch_up: Callable[[], Job]) -> None:
        """Relays the query. Raises VarlinkError if the worker fails, OSError if the client does."""
        job = catch_up()
        try:
            with suppress(BrokenPipeError):  # and its silence is noticed below
                self._channel.sendall(job.encode())
            for message in self._messages(self._readable(job, catch_up)):
                tag, text = message[:1], message[1:]
                if tag == KEEP:
                    self._keep(**json.loads(text))
                elif tag == FAULT:
                    self._supervisor.note_fault(NAME, json.loads(text)["exception"])
                else:
                    self._client.sendall(text + b"\0")
                    if tag == LAST:
                        return
        except OSError:
            # The client's connection stays counted until the worker has stopped. Otherwise a user
            # could start any number of queries by hanging up on each.
            self._channel.shutdown(socket.SHUT_RD)
            poller = select.poll()
            poller.register(self._channel, 0)
            while not poller.poll(_PING_SECONDS * 1000) and not self._end_if_stuck():
                continue
            raise
        finally:
            for fd in self._fds:
                os.close(fd)
        is_over = readable([self._over_fd])
        raise VarlinkError("io.perfmapd.Failed", message=_STOPPED if is_over else _DIED)

    def _keep(self, file: str, suffix: str) -> None:
        if self._fds:
            with (
                suppress(OverQuotaError, ChangedError, OSError),
                OpenFile(self._fds.pop(0)) as debug,
            ):
                self._binary_store.add_beside(file, suffix, debug)

    def _messages(self, readable: Iterator[None]) -> Iterator[bytes]:
        received = bytearray()
        for _ in readable:
            try:
                chunk, fds, _, _ = socket.recv_fds(self._channel, 1 << 18, 1)
            except ConnectionResetError:
                return
            if not chunk:
                return
            for fd in fds:
                os.set_inheritable(fd, False)
            self._fds += fds
            received += chunk
            if b"\0" in chunk:
                *whole, received = received.split(b"\0")
                yield from map(bytes, whole)

    def _readable(self, job: Job, catch_up: Callable[[], Job]) -> Iterator[None]:
        """Yields when the channel is readable. Meanwhile it feeds a watch and pings the worker."""
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        poller.register(self._client, 0)
        if job.method == "Watch":
            poller.register(self._over_fd, select.POLLIN)
        due = time.monotonic() + _RECHECK_SECONDS if job.method == "Watch" and job.user else None
        while True:
            seconds = max(due - time.monotonic(), 0) if due else _PING_SECONDS
            ready = dict(poller.poll(seconds * 1000))
            if not ready and self._end_if_stuck():
                raise VarlinkError("io.perfmapd.Failed", message=_STUCK)
            if self._client.fileno() in ready:
                raise BrokenPipeError
            if self._over_fd in ready:
                poller.unregister(self._over_fd)
                self._channel.shutdown(socket.SHUT_WR)
                due = None
            elif due and time.monotonic() >= due:
                latest = catch_up()
                visible_until_ns = min(latest.asked_ns, Summary.decode(latest.summary).tracked_ns)
                with suppress(BrokenPipeError, BlockingIOError):
                    self._channel.send(b"%d\n" % visible_until_ns, socket.MSG_DONTWAIT)
                due = time.monotonic() + _RECHECK_SECONDS
            if self._channel.fileno() in ready:
                yield
