"""The process that reads JVMs' memory, which is another user's and may be anything.

It has no privileges and opens nothing. A request is `[key, symbols, questions]`, and brings
descriptors of the JVM's memory and perhaps of its sweeper's schedstat. The answer is a shortfall,
or else a look, the addresses of the stamp's counters, and in hex the sites and their descriptions.
"""

import codecs
from typing import Any

from perfmapd.model.recent import Recent
from perfmapd.native.privileges import confine
from perfmapd.native.runtimes.java import MOST_JVMS, Question, descriptions_of
from perfmapd.native.runtimes.shortfalls import Shortfall
from perfmapd.runtimes.java.jvm import Jvm, UnknownVersionError
from perfmapd.runtimes.java.memory import CorruptError, EndedError, Memory, NotUpError
from perfmapd.workers.asking import serve

_SHORTFALLS = {
    UnknownVersionError: Shortfall.UNKNOWN_VERSION,
    NotUpError: Shortfall.MET_LATE,
    CorruptError: Shortfall.HALF_BUILT,
    EndedError: Shortfall.ENDED,
}
_jvms: Recent[int, Jvm] = Recent(MOST_JVMS)


def _answer(request: Any, fds: list[int]) -> object:
    key, symbols, questions = request
    memory_fd, sweeper_fd, *_ = *fds, None
    try:
        jvm = _jvms.pop(key, None) or Jvm(Memory(memory_fd), symbols)
        jvm.memory.fd, jvm.reclaiming.sweeper_fd = memory_fd, sweeper_fd
        look, sites = jvm.look(list(map(Question._make, questions)))
    except (UnknownVersionError, NotUpError, CorruptError, EndedError) as error:
        return _SHORTFALLS[type(error)]
    _jvms.put(key, jvm)
    packed = b"".join(site.pack() for site in sites)
    return look, jvm.reclaiming.counters, packed.hex(), descriptions_of(sites).hex()


def main() -> None:
    for encoding in ("utf-16", "utf-32-le", "latin-1"):  # afterwards their files may be unreadable
        codecs.lookup(encoding)
    confine()
    serve(_answer)


if __name__ == "__main__":
    main()
