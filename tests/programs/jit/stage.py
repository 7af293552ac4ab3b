"""What the plays are made of: memory, a loop to put in it, and the two ways to name that."""

import ctypes
import json
import os
import platform
import struct
import time
from ctypes import c_int, c_long, c_size_t, c_void_p
from mmap import MAP_ANONYMOUS, MAP_PRIVATE, PAGESIZE

PAGE, SLOT = PAGESIZE, 64
RW, RX, RWX = 3, 5, 7
MAP_FIXED = 0x10
MAX_STEP_SECONDS = 0.002  # a longer step was a pause: see stopwatch.h
# Counts its argument down, and returns.
LOOP = {
    "x86_64": bytes.fromhex("48ffcf 75fb c3"),
    "aarch64": struct.pack("<3I", 0xF1000400, 0x54FFFFE1, 0xD65F03C0),
}[platform.machine()]

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = libc.mremap.restype = libc.shmat.restype = c_long
libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
libc.mremap.argtypes = [c_void_p, c_size_t, c_size_t, c_int, c_void_p]
libc.munmap.argtypes = [c_void_p, c_size_t]
libc.mprotect.argtypes = [c_void_p, c_size_t, c_int]


def checked(result):
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memory(size=PAGE, prot=RWX, at=0, flags=MAP_PRIVATE | MAP_ANONYMOUS, fd=-1):
    return checked(libc.mmap(at, size, prot, flags | (MAP_FIXED if at else 0), fd, 0))


def unmap(at, size=PAGE):
    checked(libc.munmap(at, size))


def protect(at, size, prot):
    checked(libc.mprotect(at, size, prot))


def move(at, size=PAGE, to=0):
    return checked(libc.mremap(at, size, size, 3, to or memory(size, 0)))


def put(at, data=LOOP):
    ctypes.memmove(at, data, len(data))
    if platform.machine() != "x86_64":
        ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](c_void_p(at), c_void_p(at + len(data)))
    return at


def run(at, name, seconds=0.07, **more):
    """Says on stdout what ran, where and when. Any name is wrong if `name` is None."""
    function, since = ctypes.CFUNCTYPE(None, c_long)(at), time.monotonic_ns()
    while seconds > 0:
        began = time.thread_time()
        function(300_000)
        seconds -= min(time.thread_time() - began, MAX_STEP_SECONDS)
    truth = {"at": at, "since": since, "until": time.monotonic_ns(), "name": name, **more}
    os.write(1, json.dumps(truth | {"play": os.environ["PLAY"]}).encode() + b"\n")


def rest():
    """Sleeps until what comes before and after will be seen apart, even on a busy machine."""
    time.sleep(0.06)


def in_child(play):
    if not (pid := os.fork()):
        play()
        os._exit(0)
    return pid


def line(at, name):
    return f"{at:x} {SLOT:x} {name}\n".encode()


def write_map(text, mode="ab"):
    with open(f"/tmp/perf-{os.getpid()}.map", mode, buffering=0) as file:
        file.write(text)


def announce(at, name):
    write_map(line(at, name))
    return at


class Dump:
    def __init__(self, order="<", clock=time.monotonic_ns, flags=0, is_buffered=False, padding=0):
        self._order, self._clock, self._index = order, clock, 0
        self.file = open(f"jit-{os.getpid()}.dump", "w+b", -1 if is_buffered else 0)  # noqa: SIM115
        header = (0x4A695444, 1, 40, 62, padding, os.getpid(), 0, flags)
        self.file.write(struct.pack(order + "6I2Q", *header))
        memory(PAGE, RX, flags=MAP_PRIVATE, fd=self.file.fileno())

    def _record(self, kind, fields, *values, tail=b""):
        body = struct.pack(self._order + fields, *values) + tail
        prefix = struct.pack(self._order + "IIQ", kind, 16 + len(body), self._clock())
        self.file.write(prefix + body)

    def load(self, at, name, code=bytes(SLOT)):
        self._index += 1
        tail = name.encode() + b"\0" + code
        self._record(0, "II4Q", os.getpid(), 0, at, at, SLOT, self._index, tail=tail)
        return self._index

    def move(self, index, old, new):
        self._record(1, "II5Q", os.getpid(), 0, new, old, new, SLOT, index)

    def lines(self, at, *entries):
        packed = (struct.pack(self._order + "QII", at + o, n, 0) + f + b"\0" for o, n, f in entries)
        self._record(2, "QQ", at, len(entries), tail=b"".join(packed))
