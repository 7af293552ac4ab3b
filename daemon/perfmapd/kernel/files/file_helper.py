"""The process that opens and reads files on FUSE and NFS mounts for the recorder.

Each mount has a channel and a thread, so one that hangs holds up no other. A request is a pickled
`(action, handle, function, arguments)`, and a reply is `(result, exception)`. The recorder names a
file by a handle of its own choosing, so that it can close one whose opening it gave up waiting for.
"""

import os
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from perfmapd.kernel.files.remote_files import CLOSE, OPEN
from perfmapd.workers.process import channels


def _serve(channel: Connection) -> None:
    fds: dict[int, int] = {}  # by handle
    with channel, suppress(EOFError, OSError):
        while True:
            action, handle, function, arguments = channel.recv()
            if action == CLOSE:
                with suppress(KeyError, OSError):
                    os.close(fds.pop(handle))
                continue
            try:
                result = function(*arguments)
            except Exception as error:
                channel.send((None, error))
                continue
            if action == OPEN:
                fds[handle] = result
            channel.send((result, None))
    for fd in fds.values():
        with suppress(OSError):
            os.close(fd)


def main() -> None:
    for channel in channels():
        threading.Thread(target=_serve, args=[Connection(channel.detach())], daemon=True).start()
    os._exit(0)


if __name__ == "__main__":
    main()
