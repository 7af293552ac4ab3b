"""The process that answers one user's questions, so that none can slow or bloat the recorder.

Each question comes as a socket of its own, over the channel from the recorder. On that it sends
a JSON line, a `Job`, and during a watch a line for each time up to which the asker's processes have
been looked at; it shuts its side when the recording ends. A message back is a tag, JSON and NUL.
"""

import gc
import json
import os
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from perfmapd.children import CHANNEL_FD
from perfmapd.maps.mapping import FOREVER
from perfmapd.query.context import Context, Viewer
from perfmapd.query.questions import answer, reporting_damage
from perfmapd.query.watch import watch
from perfmapd.service.jobs import FAULT, KEEP, LAST, MORE, Job
from perfmapd.service.varlink import Parameters, VarlinkError, encode, replies, typed_errors
from perfmapd.store.recording import Recording
from perfmapd.store.summary import Summary
from perfmapd.symbols.elf import ElfNamer

_ROWS_A_BATCH = 250
_ROWS_WITHOUT_MORE = 20_000


class _Question:
    def __init__(self, channel: socket.socket, directory: Path, elf: ElfNamer) -> None:
        self._channel, self._directory, self._elf = channel, directory, elf
        self._received = bytearray()
        self._vouched_ns = FOREVER

    def run(self) -> None:
        with self._channel as channel, suppress(OSError):
            while b"\n" not in self._received:
                if not (chunk := channel.recv(1 << 16)):
                    return
                self._received += chunk
            line, _, self._received = self._received.partition(b"\n")
            for reply in replies(self._guarded(Job(*json.loads(line)))):
                # Sending nothing still fails if the asker has left.
                tag = MORE if reply and reply.get("continues") else LAST
                channel.sendall(tag + encode(reply) if reply else b"")

    def add_beside(self, file: str, suffix: str, fd: int) -> None:
        socket.send_fds(self._channel, [KEEP + encode({"file": file, "suffix": suffix})], [fd])

    def _guarded(self, job: Job) -> Iterator[Parameters | None]:
        try:
            with typed_errors(), reporting_damage(), Recording(self._directory) as recording:
                viewer = Viewer((job.user[0], job.user[1]) if job.user else None, job.sees_physical)
                live = Summary.decode(job.summary)
                context = Context(recording, self._elf, live, job.notes, job.asked_ns, self, viewer)
                yield from (self._watch if job.method == "Watch" else _batches)(context, job)
        except VarlinkError:
            raise
        except Exception as error:
            self._channel.sendall(FAULT + encode({"exception": traceback.format_exc()}))
            message = f"the recorder could not answer: {type(error).__name__}.\nIts log says more."
            raise VarlinkError("io.perfmapd.Failed", message=message) from None

    def _read_vouched_ns(self) -> int | None:
        with suppress(BlockingIOError):
            while chunk := self._channel.recv(1 << 16, socket.MSG_DONTWAIT):
                *lines, self._received = (self._received + chunk).split(b"\n")
                self._vouched_ns = int(lines[-1]) if lines else self._vouched_ns
            return None
        return self._vouched_ns

    def _watch(self, context: Context, job: Job) -> Iterator[Parameters | None]:
        if not job.more:
            raise VarlinkError("ExpectedMore")
        self._vouched_ns = job.asked_ns if job.user else FOREVER
        news = watch(context, self._read_vouched_ns, **job.parameters)
        yield {"rows": [], "notes": []}
        for rows in news:
            for at in range(0, len(rows), _ROWS_A_BATCH):
                yield {"rows": rows[at : at + _ROWS_A_BATCH], "notes": []}
            yield None
        yield {"rows": [], "notes": []}


def _batches(context: Context, job: Job) -> Iterator[Parameters | None]:
    rows = answer(context, job.method, job.parameters)
    size = _ROWS_A_BATCH if job.more else _ROWS_WITHOUT_MORE
    if job.method == "Profile":  # its rows are large
        size = 1
    while len(batch := list(islice(rows, size))) == size:
        if not job.more:
            raise VarlinkError("ExpectedMore")
        yield {"rows": batch, "notes": []}
    yield {"rows": batch, "notes": context.take_notes()}


def main() -> None:
    directory, is_trusted = Path(sys.argv[1]), sys.argv[2] == "trusted"
    with suppress(OSError):  # at the service's memory limit, a question goes and the recorder stays
        Path("/proc/self/oom_score_adj").write_text("900" if is_trusted else "1000")
    os.nice(0 if is_trusted else 10)
    gc.set_threshold(50_000)
    control, elf = socket.socket(fileno=CHANNEL_FD), ElfNamer()
    control.set_inheritable(False)
    while fds := socket.recv_fds(control, 1, 1)[1]:
        os.set_inheritable(fds[0], False)
        question = _Question(socket.socket(fileno=fds[0]), directory, elf)
        threading.Thread(target=question.run, daemon=True).start()
    os._exit(0)


if __name__ == "__main__":
    main()
