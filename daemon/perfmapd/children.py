"""Starts one of this package's modules as a process, with a socket to it."""

import os
import socket
import sys
from collections.abc import Mapping

CHANNEL_FD = 3  # the child's end


def start(module: str, arguments: list[str], env: Mapping[str, str]) -> tuple[int, socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs:
        pid = os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", "-m", module, *arguments],
            env,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, theirs.fileno(), CHANNEL_FD),
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                (os.POSIX_SPAWN_DUP2, 1, 2),
            ],
            setsid=True,  # away from the terminal and its signals
            setsigmask=[],
        )
    return pid, ours
