"""Decides who may ask the viewer's server.

Every user of the machine can reach a loopback port, and so can any page in a browser on it.
"""

import os
import re
import secrets
import socket
import sys
import time

_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.ASCII | re.IGNORECASE)
_TICKET_SECONDS = 60


def why_foreign(hosts: list[str], origins: list[str]) -> str | None:
    """Says why a request's headers show that another site has made it, if they do.

    Any port will do, since `ssh -L` may have changed it.
    """
    if len(hosts) != 1 or not _LOOPBACK_HOST.fullmatch(hosts[0]):
        return "The Host is not this machine's loopback.\nOpen the URL that was printed."
    if any(origin != f"http://{hosts[0]}" for origin in origins):
        return "Another site's page has asked.\nOpen the URL that was printed."
    return None


def _are_equal(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


class Admission:
    """The secret, and a ticket for it.

    A browser gets its URL on a command line, which all users can read. So that has the ticket,
    which is good once, for a short time, and for this user alone.
    """

    def __init__(self) -> None:
        self.token = secrets.token_urlsafe(24)
        self._ticket, self._ticket_expiry = "", 0.0

    def admits(self, token: str) -> bool:
        return _are_equal(token, self.token)

    def issue_ticket(self) -> str:
        self._ticket = secrets.token_urlsafe(24)
        self._ticket_expiry = time.monotonic() + _TICKET_SECONDS
        return self._ticket

    def redeem(self, ticket: str, connection: socket.socket) -> bool:
        is_good = time.monotonic() < self._ticket_expiry and _are_equal(ticket, self._ticket)
        if not is_good or _peer_uid(connection) != os.geteuid():
            return False
        self._ticket_expiry = 0
        return True


def _peer_uid(connection: socket.socket) -> int | None:
    """Gives the owner of the other end of a loopback connection, while that is open."""
    ends = [
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
        for host, port in (connection.getpeername(), connection.getsockname())
    ]
    with open("/proc/net/tcp", encoding="ascii") as table:
        rows = (line.split() for line in table)
        # One that has been closed is listed as root's, in a state other than 1.
        return next((int(row[7]) for row in rows if row[1:4] == [*ends, "01"]), None)
