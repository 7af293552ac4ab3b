"""Answers the queries that come to a query worker.

Each query comes as a socket of its own, over the channel from the recorder. On that socket the
recorder sends a `Job`, as a line of JSON. During a watch it then sends a line for each time up to
which it has read who owns the client's processes, and it shuts its side when the recording ends.
A message back is a tag, JSON and NUL.
"""

import json
import queue
import socket
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from itertools import islice
from pathlib import Path

from perfmapd.model.mapping import FOREVER
from perfmapd.open_file import OpenFile
from perfmapd.query.context import Context, Viewer
from perfmapd.query.dispatch import answer, reporting_damage
from perfmapd.query.methods.memory.watch import watch
from perfmapd.service.query_messages import FAULT, KEEP, LAST, MORE, Job
from perfmapd.service.varlink import Parameters, VarlinkError, encode, replies, typed_errors
from perfmapd.store.recording import Recording
from perfmapd.store.summary import Summary
from perfmapd.symbols.elf import ElfNamer

_LINGER_SECONDS = 0.02  # short, since a reader keeps an index from being tidied as it ends
_ROWS_A_BATCH = 250
_ROWS_WITHOUT_MORE = 20_000


class _OpenRecording:
    """A thread's recording. It serves the next query too, if nothing has been stored since."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._stack = directory, ExitStack()
        self._held: tuple[str, Recording] | None = None

    def as_of(self, summary: str) -> Recording:
        if not self._held or self._held[0] != summary:
            self.close()
            recording = Recording(self._directory, remembers=True)
            self._held = summary, self._stack.enter_context(recording)
        return self._held[1]

    def close(self) -> None:
        self._held = None
        self._stack.close()


class _Query:
    """Answers one job on its channel. It is also the query's `DebugFileSink`."""

    def __init__(self, channel: socket.socket, opened: _OpenRecording, elf: ElfNamer) -> None:
        self._channel, self._opened, self._elf = channel, opened, elf
        self._received = bytearray()
        self._visible_until_ns = FOREVER

    def run(self) -> None:
        with self._channel as channel, suppress(OSError):
            while b"\n" not in self._received:
                if not (chunk := channel.recv(1 << 16)):
                    return
                self._received += chunk
            line, _, self._received = self._received.partition(b"\n")
            for reply in replies(self._guarded(Job(*json.loads(line)))):
                # Sending nothing still fails if the client has left.
                tag = MORE if reply and reply.get("continues") else LAST
                channel.sendall(tag + encode(reply) if reply else b"")

    def add_beside(self, file: str, suffix: str, debug: OpenFile) -> None:
        message = KEEP + encode({"file": file, "suffix": suffix})
        socket.send_fds(self._channel, [message], [debug.fd])

    def _guarded(self, job: Job) -> Iterator[Parameters | None]:
        try:
            with typed_errors(), reporting_damage():
                recording = self._opened.as_of(job.summary)
                viewer = Viewer((job.user[0], job.user[1]) if job.user else None, job.sees_physical)
                live = Summary.decode(job.summary)
                context = Context(
                    recording, self._elf, live, job.lag_note, job.asked_ns, self, viewer
                )
                if job.lag_note:
                    context.notes.append(job.lag_note)
                yield from (self._watch if job.method == "Watch" else _batches)(context, job)
        except VarlinkError:
            raise
        except MemoryError:
            message = "there is not enough memory for this query.\nAsk about less time."
            raise VarlinkError("io.perfmapd.Failed", message=message) from None
        except Exception as error:
            self._channel.sendall(FAULT + encode({"exception": traceback.format_exc()}))
            message = f"the recorder could not answer: {type(error).__name__}.\nIts log says more."
            raise VarlinkError("io.perfmapd.Failed", message=message) from None

    def _read_visible_until_ns(self) -> int | None:
        """Gives the latest time that the recorder has sent, or None once it has shut its side."""
        with suppress(BlockingIOError):
            while chunk := self._channel.recv(1 << 16, socket.MSG_DONTWAIT):
                *lines, self._received = (self._received + chunk).split(b"\n")
                self._visible_until_ns = int(lines[-1]) if lines else self._visible_until_ns
            return None
        return self._visible_until_ns

    def _watch(self, context: Context, job: Job) -> Iterator[Parameters | None]:
        if not job.more:
            raise VarlinkError("ExpectedMore")
        self._visible_until_ns = job.asked_ns if job.user else FOREVER
        news = watch(context, self._read_visible_until_ns, **job.parameters)
        yield {"rows": [], "notes": []}
        for rows in news:
            for at in range(0, len(rows), _ROWS_A_BATCH):
                yield {"rows": rows[at : at + _ROWS_A_BATCH], "notes": []}
            yield None
        yield {"rows": [], "notes": []}


def _batches(context: Context, job: Job) -> Iterator[Parameters | None]:
    rows = answer(context, job.method, job.parameters)
    size = _ROWS_A_BATCH if job.more else _ROWS_WITHOUT_MORE
    if job.method in ("Profile", "Rectangles", "Load"):  # their rows are large
        size = 1
    while len(batch := list(islice(rows, size))) == size:
        if not job.more:
            raise VarlinkError("ExpectedMore")
        yield {"rows": batch, "notes": []}
    yield {"rows": batch, "notes": context.take_notes()}


class QueryThreads:
    """Runs each query on a thread, which then lingers: a second query costs it half as much."""

    def __init__(self, directory: Path, elf: ElfNamer) -> None:
        self._directory, self._elf = directory, elf
        self._channels: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def take(self, channel: socket.socket) -> None:
        self._channels.put(channel)
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._run, daemon=True).start()

    def _next(self) -> socket.socket | None:
        self._idle.release()
        with suppress(queue.Empty):
            return self._channels.get(timeout=_LINGER_SECONDS)
        # If `take` has just counted on this thread, its channel is on the way.
        return None if self._idle.acquire(blocking=False) else self._channels.get()

    def _run(self) -> None:
        channel: socket.socket | None = self._channels.get()
        with closing(_OpenRecording(self._directory)) as opened:
            while channel:
                _Query(channel, opened, self._elf).run()
                channel = self._next()
