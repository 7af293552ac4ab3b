"""Answers io.perfmapd from the store, on a thread for each connection."""

import errno
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Protocol

import structlog

from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.query.context import Context
from perfmapd.query.questions import QUESTIONS, reporting_damage
from perfmapd.query.status import status
from perfmapd.query.watch import watch
from perfmapd.service.varlink import Parameters, Service, VarlinkError
from perfmapd.store.recording import Recording
from perfmapd.store.summary import Summary
from perfmapd.store.vault import VaultWriter
from perfmapd.symbols.elf import ElfNamer

_MOST_CONNECTIONS = 64
_ROWS_A_BATCH = 250
_ROWS_WITHOUT_MORE = 20_000
_LAST_WORDS_SECONDS = 2.0
_PEER = struct.Struct("iII")  # pid, uid, gid

log = structlog.get_logger()


class Live(Protocol):
    """The recorder, as a question sees it."""

    vault: VaultWriter

    def summary(self) -> Summary:
        """The counts as of now. Never waits."""

    def catch_up(self, pid: int | None, wants_frames: bool) -> tuple[Summary, str | None]:
        """Wait for the store to hold all up to now. If it is slow to, give a note that says so."""


def _info() -> Parameters:
    from importlib.metadata import version  # slow to import, and seldom needed

    return {"vendor": "perfmapd", "product": "perfmapd", "version": version("perfmapd"), "url": ""}


class Server:
    def __init__(self, directory: Path, live: Live, elf: ElfNamer) -> None:
        self._directory, self._live, self._elf = directory, live, elf
        self._places = threading.BoundedSemaphore(_MOST_CONNECTIONS)
        self._is_over = threading.Event()
        self._watchers: set[threading.Thread] = set()
        text = Path(__file__).with_name("io.perfmapd.varlink").read_text()
        self._service = Service(text, _info)

    def start(self, listening: socket.socket) -> None:
        threading.Thread(target=self._accept, args=[listening], name="accept", daemon=True).start()

    def finish(self) -> None:
        """The recording is complete. Let those who watch it hear the last of it."""
        self._is_over.set()
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        for watcher in list(self._watchers):
            watcher.join(max(deadline - time.monotonic(), 0))

    def _accept(self, listening: socket.socket) -> None:
        while True:
            try:
                connection, _ = listening.accept()
            except OSError as error:
                if error.errno == errno.EINVAL:
                    return  # it has been shut down
                time.sleep(0.1)  # for descriptors to come free
                continue
            if self._places.acquire(blocking=False):
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()
            else:
                connection.close()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection, suppress(OSError):
                peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
                _, uid, _ = _PEER.unpack(peer)
                self._service.serve(connection, partial(self._handle, uid))
        finally:
            self._watchers.discard(threading.current_thread())
            self._places.release()

    def _handle(
        self, uid: int, method: str, parameters: Parameters, more: bool
    ) -> Iterator[Parameters | None]:
        try:
            with reporting_damage():
                yield from self._answer(uid, method, parameters, more)
        except PerfmapdError as error:
            name = "BadRequest" if isinstance(error, UsageError) else "Failed"
            raise VarlinkError(f"io.perfmapd.{name}", message=str(error)) from None
        except VarlinkError:
            raise
        except Exception as error:  # a fault in a question must not end the recording
            log.exception("a question failed", method=method)
            message = f"the recorder could not answer: {error!r}.\nIts log has the details."
            raise VarlinkError("io.perfmapd.Failed", message=message) from None

    def _answer(
        self, uid: int, method: str, parameters: Parameters, more: bool
    ) -> Iterator[Parameters | None]:
        if method == "Status":
            with Recording(self._directory) as recording:
                yield status(Context(recording, self._elf, self._live.summary()))
            return
        asked_ns = time.monotonic_ns()
        summary, behind = self._live.catch_up(parameters.get("pid"), method == "Pages")
        with Recording(self._directory) as recording:
            notes = [behind] if behind else []
            context = Context(
                recording, self._elf, summary, notes, asked_ns, self._live.vault, is_root=uid == 0
            )
            if method == "Watch":
                yield from self._watch(context, parameters, more)
                return
            rows = QUESTIONS[method](context, **parameters)
            size = _ROWS_A_BATCH if more else _ROWS_WITHOUT_MORE
            while len(batch := list(islice(rows, size))) == size:
                if not more:
                    raise VarlinkError("ExpectedMore")
                yield {"rows": batch, "notes": []}
            yield {"rows": batch, "notes": context.take_notes()}

    def _watch(
        self, context: Context, parameters: Parameters, more: bool
    ) -> Iterator[Parameters | None]:
        if not more:
            raise VarlinkError("ExpectedMore")
        self._watchers.add(threading.current_thread())
        news = watch(context, self._is_over.is_set, **parameters)
        yield {"rows": [], "notes": []}
        for rows in news:
            for at in range(0, len(rows), _ROWS_A_BATCH):
                yield {"rows": rows[at : at + _ROWS_A_BATCH], "notes": []}
            yield None
        yield {"rows": [], "notes": []}
