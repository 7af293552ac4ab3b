"""Drives programs/toucher.c, and knows the kernel's answers about it."""

import ctypes
import os
import struct
from mmap import MAP_ANONYMOUS, MAP_PRIVATE, MAP_SHARED

from harness import PAGE, Puppet

RW, HUGE = 3, 2 << 20
PRIVATE_ANONYMOUS, SHARED_ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS, MAP_SHARED | MAP_ANONYMOUS
MAP_FIXED, MAP_HUGETLB, SHM_HUGETLB = 0x10, 0x40000, 0o4000
CLONE_NEWIPC = 0x8000000


class Toucher(Puppet):
    def call(self, *words):
        """Calls a function that returns an int, and checks that it did not fail."""
        result = ctypes.c_int(self.do(*words)).value
        assert result >= 0, words
        return result

    def map(self, size, flags=PRIVATE_ANONYMOUS, fd=-1, prot=RW, offset=0, at=0):
        flags |= MAP_FIXED if at else 0
        address = self.do("mmap", at, size, prot, flags, fd, offset)
        assert address != -1
        return address

    def map_file(self, path, size, flags=MAP_SHARED, **more):
        address = self.map(size, flags, fd := self.call("open", path, os.O_RDWR), **more)
        self.call("close", fd)
        return address

    def attach(self, shmid):
        address = self.do("shmat", shmid, 0, 0)
        assert address != -1
        return address

    def new_segment(self, size, flags=0):
        """Makes a System V segment, and gives its id and address.

        It goes when the last process lets go.
        """
        address = self.attach(shmid := self.call("shmget", 0, size, 0o600 | flags))
        self.call("shmctl", shmid, 0, 0)
        return shmid, address

    def new_memfd(self, name, size):
        """Makes a memfd, and gives a path to it."""
        self.call("ftruncate", fd := self.call("memfd_create", name, 0), size)
        return f"/proc/{self.pid}/fd/{fd}"

    def poke(self, address):
        self.do("poke", address)
        return address

    def descend(self):
        """Forks a child, which takes all calls until it leaves."""
        self.do("descend")
        return Toucher(self.process)

    def leave(self):
        self.do("_exit", 0)

    def physical(self, address):
        with open(f"/proc/{self.pid}/pagemap", "rb", 0) as file:
            (entry,) = struct.unpack("Q", os.pread(file.fileno(), 8, address // PAGE * 8))
        assert entry >> 63
        return hex(entry % 2**55 * PAGE + address % PAGE)


def touches(run):
    """Gives the latest data sample of each pid and address."""
    return {(r["pid"], int(r["address"], 16)): r for r in run.ask("samples") if "address" in r}


def place(row):
    return row["object_id"], row["object_offset"]
