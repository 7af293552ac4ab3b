"""Makes recordings whose every period and loss is known, by importing a made-up perf.data."""

import struct

from perfmapd.importer.job import import_file

MS = 1_000_000
START_NS = 10_000 * MS
TEXT, FUNCTION_BYTES = 0x400000, 0x100
CPU_CLOCK, CYCLES = (1, 0), (0, 0)  # type and config
_IP, _TID, _TIME, _CALLCHAIN, _ID, _CPU, _PERIOD = 1, 2, 4, 32, 64, 128, 256
_MMAP, _HAS_TRAILERS = 1 << 8, 1 << 18  # flags
_USER_CONTEXT = 2**64 - 512
SAMPLING_ID, TRACKING_ID = 10, 20  # each plus the number of the CPU


class PerfData:
    """In perf's pipe form. Each method adds a record, `step_ms` after the last.

    Functions are named by a perf map. With `has_dummy`, a second event has the map events.
    """

    def __init__(self, event=CPU_CLOCK, has_cpus=True, has_dummy=False):
        self.time_ns, self.notes = START_NS, []
        self._has_cpus, self._has_dummy = has_cpus, has_dummy
        self._functions, self._pids, self._records = {}, set(), []
        fields = _IP | _TID | _TIME | _CALLCHAIN | _PERIOD | _CPU * has_cpus | _ID * has_dummy
        attrs = [(event, _MMAP * (not has_dummy), SAMPLING_ID), ((1, 9), _MMAP, TRACKING_ID)]
        for (kind, config), flags, id in attrs[: 1 + has_dummy]:
            attr = struct.pack("<II5Q16x", kind, 64, config, 1, fields, 0, flags | _HAS_TRAILERS)
            self._add(64, attr + struct.pack("<QQ", id, id + 1))

    def _add(self, kind, body):
        self._records.append(struct.pack("<IHH", kind, 2, 8 + len(body)) + body)

    def _where(self, pid, cpu, step_ms, id=SAMPLING_ID):
        """Packs a record's thread, time and CPU.

        With no step it has no time, like those that perf itself makes up.
        """
        self.time_ns += round((step_ms or 0) * MS)
        fields = struct.pack("<IIQ", pid, pid, 0 if step_ms is None else self.time_ns)
        fields += struct.pack("<Q", id + cpu) * self._has_dummy
        return fields + struct.pack("<Q", cpu) * self._has_cpus

    def _add_other(self, kind, body, *where):
        self._add(kind, body + bytes(-len(body) % 8) + self._where(*where))

    def start(self, pid, comm):
        self._pids.add(pid)
        self._add_other(3, struct.pack("<II", pid, pid) + comm.encode() + b"\0", pid, 0, 1)
        self.mmap(pid, "//anon")

    def mmap(self, pid, path, start=TEXT):
        head = struct.pack("<II3Q", pid, pid, start, 0x10000, 0)
        self._add_other(1, head + path.encode() + b"\0", pid, 0, 1)

    def fork(self, parent, pid):
        self._add_other(7, struct.pack("<4IQ", pid, parent, pid, parent, 0), pid, 0, 1)

    def exit(self, pid):
        self._add_other(4, struct.pack("<4IQ", pid, 1, pid, 1, 0), pid, 0, 1)

    def sample(self, pid, stack, period=MS, cpu=0, step_ms=1):
        """Adds a sample. The stack is leaf first, and has names or addresses."""
        chain = [_USER_CONTEXT, *(f if isinstance(f, int) else self._address(f) for f in stack)]
        body = struct.pack("<Q", chain[1]) + self._where(pid, cpu, step_ms)
        self._add(9, body + struct.pack(f"<{len(chain) + 2}Q", period, len(chain), *chain))

    def _address(self, name):
        return self._functions.setdefault(name, TEXT + len(self._functions) * FUNCTION_BYTES) + 8

    def end_round(self):
        self._add(68, b"")

    def lost(self, count, cpu=0):
        self._add_other(2, struct.pack("<QQ", SAMPLING_ID + cpu, count), 0, cpu, 1)

    def lost_in_all(self, count, id=SAMPLING_ID):
        """Adds the total of losses that perf 6.1 and later write at the end, for each event."""
        self._add_other(13, struct.pack("<Q", count), 0, 0, None, id)

    def imported(self, folder):
        """Returns the state directory."""
        folder.mkdir(exist_ok=True)
        lines = (f"{at:x} {FUNCTION_BYTES:x} {name}\n" for name, at in self._functions.items())
        text = "".join(lines)
        for pid in self._pids:
            (folder / f"perf-{pid}.map").write_text(text)
        path = folder / "perf.data"
        path.write_bytes(b"PERFILE2" + struct.pack("<Q", 16) + b"".join(self._records))
        import_file(str(path), folder / "state", False, lambda *_: None, self.notes.append)
        return folder / "state"
