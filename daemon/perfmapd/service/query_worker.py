"""The process that answers one user's queries, so that none can slow or bloat the recorder."""

import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

from perfmapd.symbols.elf import ElfNamer
from perfmapd.workers.process import SOCKET_FD, channels


def main() -> None:
    directory, is_trusted = Path(sys.argv[1]), sys.argv[2] == "trusted"
    with suppress(OSError):  # at the service's memory limit, a query goes and the recorder stays
        Path("/proc/self/oom_score_adj").write_text("900" if is_trusted else "1000")
    os.nice(0 if is_trusted else 10)
    gc.set_threshold(50_000, 50)
    os.set_inheritable(SOCKET_FD, False)
    elf = ElfNamer()
    elf.prepare()
    from perfmapd.service.query_runner import QueryThreads  # while the worker starts

    threads = QueryThreads(directory, elf)
    for channel in channels():
        threads.take(channel)
    os._exit(0)


if __name__ == "__main__":
    main()
