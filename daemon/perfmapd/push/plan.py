"""What a push is asked to do, and what it reports."""

from typing import NamedTuple, TypedDict

KINDS = ("cpu", "waiting", "memory")


class PushRow(TypedDict):
    """What one round has sent, and what it could not."""

    until_wall_ns: int | None  # the end of its last window
    requests: int
    samples: int
    rejected_requests: int
    rejected_samples: int
    rejected_profiles: int  # of requests that were taken in part
    unread_profiles: int
    expired_segments: int  # that went before they were read


class Plan(NamedTuple):
    """What is to be pushed."""

    kinds: list[str]
    interval_ns: int
    since: str | None  # where to begin, if there is no cursor
    is_once: bool
