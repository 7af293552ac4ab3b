"""Usage: stalling_fs.py FOLDER MOUNTPOINT GATE. Mirrors a folder, and hangs while GATE exists.

It takes each request before it hangs, so not even SIGKILL ends the thread that made it.
"""

import os
import sys
import time

import mfusepy

FOLDER, MOUNTPOINT, GATE = sys.argv[1:]
STAT = "st_mode st_ino st_nlink st_uid st_gid st_size st_blocks"
STATVFS = "f_bsize f_frsize f_blocks f_bfree f_bavail f_namemax"


def real(path):
    while os.path.exists(GATE):
        time.sleep(0.01)
    return FOLDER + (path or "")


class Mirror(mfusepy.Operations):
    use_ns = True

    def getattr(self, path, fh=None):
        found = os.lstat(real(path))
        times = {f"st_{kind}time": getattr(found, f"st_{kind}time_ns") for kind in "amc"}
        return {name: getattr(found, name) for name in STAT.split()} | times

    def statfs(self, path):
        found = os.statvfs(real(path))
        return {name: getattr(found, name) for name in STATVFS.split()}

    def readdir(self, path, fh):
        names = os.listdir(real(path))
        return [(name, self.getattr(f"{path}/{name}"), 0) for name in names]

    def open(self, path, flags):
        return os.open(real(path), flags)

    def create(self, path, mode, fi=None):
        return os.open(real(path), os.O_RDWR | os.O_CREAT, mode)

    def read(self, path, size, offset, fh):
        real(path)
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        real(path)
        return os.pwrite(fh, data, offset)

    def flush(self, path, fh):
        real(path)

    def fsync(self, path, datasync, fh):
        real(path)

    def release(self, path, fh):
        os.close(fh)

    def truncate(self, path, length, fh=None):
        os.truncate(real(path), length)

    def mkdir(self, path, mode):
        os.mkdir(real(path), mode)

    def chmod(self, path, mode):
        os.chmod(real(path), mode)

    def rename(self, old, new):
        os.rename(real(old), real(new))

    def unlink(self, path):
        os.unlink(real(path))

    def rmdir(self, path):
        os.rmdir(real(path))


mfusepy.FUSE(Mirror(), MOUNTPOINT, foreground=True, use_ino=True)
