"""Opens what the JVM worker needs of a process, which it has no right to open itself."""

import os
from contextlib import suppress
from pathlib import Path

from perfmapd.kernel import proc
from perfmapd.model.mapping import FOREVER
from perfmapd.times import SECOND

_SWEEPER = b"Sweeper thread\n"
_LONGEST_SEARCH_NS = 10 * SECOND  # a JVM that is to have a sweeper has it by then


class JvmProcess:
    """Descriptors of the program that a pid had when this was made. Raises OSError."""

    def __init__(self, pid: int, symbols: dict[str, int], now_ns: int) -> None:
        self.pid, self.symbols = pid, symbols
        self.uid = os.stat(f"/proc/{pid}").st_uid
        self.descriptors = [os.open(f"/proc/{pid}/mem", os.O_RDONLY | os.O_CLOEXEC)]
        self.is_read = False
        self.counters: list[int] = []  # of its stamp, as BPF has been told
        self._opened_ns = self._search_ns = now_ns

    def has_ended(self) -> bool:
        """Says whether its address space is gone. No page is at 0, so this reads none."""
        try:
            return not os.pread(self.descriptors[0], 1, 0)
        except OSError:
            return False

    def seek_sweeper(self, now_ns: int) -> None:
        """Looks for the thread that frees code before Java 20, at intervals that double."""
        age_ns = now_ns - self._opened_ns
        if len(self.descriptors) > 1 or now_ns < self._search_ns:
            return
        self._search_ns = now_ns + age_ns if age_ns < _LONGEST_SEARCH_NS else FOREVER
        for tid in proc.thread_ids(self.pid):
            task = Path(f"/proc/{self.pid}/task/{tid}")
            with suppress(OSError):
                if (task / "comm").read_bytes() == _SWEEPER:
                    self.descriptors.append(os.open(task / "schedstat", os.O_CLOEXEC))
                    return

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())
