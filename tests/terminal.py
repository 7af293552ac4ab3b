"""A command on a terminal of its own."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
import time


class Terminal:
    def __init__(self, *command, stdin=None, **environment):
        self._fd, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 140, 0, 0))
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=stdin or theirs,
            stdout=theirs,
            stderr=theirs,
            env=os.environ | {"TERM": "xterm-256color"} | environment,
        )
        os.close(theirs)
        self.shown = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._fd)

    def _read(self):
        try:
            if select.select([self._fd], [], [], 0.1)[0]:
                self.shown += os.read(self._fd, 1 << 16)
        except OSError:  # it has ended
            return False
        return True

    def expect(self, text, after=b""):
        """Types something, and waits for what is new on the screen to have this."""
        self.expect_match(re.escape(text.encode()), after)

    def expect_match(self, pattern, after=b""):
        start, deadline = len(self.shown), time.monotonic() + 30
        os.write(self._fd, after)
        while not re.search(pattern, self.shown[start:]):
            assert self._read(), self.shown[-2000:]
            assert time.monotonic() < deadline, self.shown[-2000:]

    def finish(self, after=b""):
        os.write(self._fd, after)
        while self._read():
            continue
        return self.process.wait()
