"""Carries one question to its answerer, and the replies back to the client."""

import json
import os
import select
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import structlog

from perfmapd.service.query_workers import FAULT, KEEP, LAST, Job
from perfmapd.service.varlink import VarlinkError
from perfmapd.store.binary_store import BinaryStore, ChangedError, OverQuotaError
from perfmapd.store.summary import Summary

_VOUCH_SECONDS = 0.4
_DIED = "the process that was answering ended, perhaps for lack of memory.\nAsk about less time."

log = structlog.get_logger()


class Relay:
    def __init__(
        self, client: socket.socket, channel: socket.socket, binary_store: BinaryStore, over_fd: int
    ) -> None:
        """`over_fd` becomes readable when the recording is complete."""
        self._client, self._channel, self._binary_store, self._over_fd = (
            client,
            channel,
            binary_store,
            over_fd,
        )
        self._fds: list[int] = []  # that have come, and have yet to be taken

    def run(self, catch_up: Callable[[], Job]) -> None:
        """Raises VarlinkError if the answerer dies, and OSError if the client leaves or stalls."""
        job = catch_up()
        try:
            with suppress(BrokenPipeError):  # and its silence is noticed below
                self._channel.sendall(job.encode())
            for message in self._messages(self._readable(job, catch_up)):
                tag, text = message[:1], message[1:]
                if tag == KEEP:
                    self._keep(**json.loads(text))
                elif tag == FAULT:
                    log.error("a question failed", method=job.method, **json.loads(text))
                else:
                    self._client.sendall(text + b"\0")
                    if tag == LAST:
                        return
        except OSError:
            # It holds its place until the answerer has stopped, or leaving would lift every limit.
            self._channel.shutdown(socket.SHUT_RD)
            poller = select.poll()
            poller.register(self._channel, 0)
            poller.poll()
            raise
        finally:
            for fd in self._fds:
                os.close(fd)
        raise VarlinkError("io.perfmapd.Failed", message=_DIED)

    def _keep(self, file: str, suffix: str) -> None:
        if self._fds:
            with suppress(OverQuotaError, ChangedError, OSError):
                self._binary_store.add_beside(file, suffix, self._fds[0])
            os.close(self._fds.pop(0))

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
        """Yields whenever the channel is. Meanwhile it tells a watch what it needs to go on."""
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        poller.register(self._client, 0)
        if job.method == "Watch":
            poller.register(self._over_fd, select.POLLIN)
        due = time.monotonic() + _VOUCH_SECONDS if job.method == "Watch" and job.user else None
        while True:
            ready = dict(poller.poll(due and max(due - time.monotonic(), 0) * 1000))
            if self._client.fileno() in ready:
                raise BrokenPipeError
            if self._over_fd in ready:
                poller.unregister(self._over_fd)
                self._channel.shutdown(socket.SHUT_WR)
                due = None
            elif due and time.monotonic() >= due:
                latest = catch_up()
                vouched_ns = min(latest.asked_ns, Summary.decode(latest.summary).tracked_ns)
                with suppress(BrokenPipeError, BlockingIOError):
                    self._channel.send(b"%d\n" % vouched_ns, socket.MSG_DONTWAIT)
                due = time.monotonic() + _VOUCH_SECONDS
            if self._channel.fileno() in ready:
                yield
