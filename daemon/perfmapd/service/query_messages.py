"""What the recorder and a query worker say to each other."""

import json
from typing import NamedTuple

from perfmapd.service.varlink import Parameters

# The tags of a worker's messages: a reply, the last reply, a debug file, and a traceback.
MORE, LAST, KEEP, FAULT = b"+", b".", b"K", b"!"


class Job(NamedTuple):
    """A query, with all that the worker needs to know of its client and of the recorder."""

    method: str
    parameters: Parameters
    more: bool
    user: tuple[int, int] | None
    sees_physical: bool
    summary: str
    lag_note: str | None
    asked_ns: int

    def encode(self) -> bytes:
        return json.dumps(self).encode() + b"\n"
