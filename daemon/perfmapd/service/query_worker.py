"""The process that answers one user's questions, so that none can slow or bloat the recorder."""

import gc
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from perfmapd.children import CHANNEL_FD
from perfmapd.symbols.elf import ElfNamer


def main() -> None:
    directory, is_trusted = Path(sys.argv[1]), sys.argv[2] == "trusted"
    with suppress(OSError):  # at the service's memory limit, a question goes and the recorder stays
        Path("/proc/self/oom_score_adj").write_text("900" if is_trusted else "1000")
    os.nice(0 if is_trusted else 10)
    gc.set_threshold(50_000)
    control, elf = socket.socket(fileno=CHANNEL_FD), ElfNamer()
    control.set_inheritable(False)
    elf.prepare()
    from perfmapd.service.query_runner import QueryThreads  # while the worker starts

    threads = QueryThreads(directory, elf)
    while fds := socket.recv_fds(control, 1, 1)[1]:
        os.set_inheritable(fds[0], False)
        threads.take(socket.socket(fileno=fds[0]))
    os._exit(0)


if __name__ == "__main__":
    main()
