"""What each format must provide."""

from collections.abc import Iterable
from importlib import import_module
from typing import NamedTuple, Protocol, cast

from perfmapd.push.batch import Batch

NAMES = ("otlp", "pyroscope")


class Request(NamedTuple):
    """The parts of an HTTP request that its format decides."""

    body: bytes  # compressed
    plain_size: int
    headers: dict[str, str]
    query: dict[str, str]


class Format(Protocol):
    """What the module of a format defines."""

    PATH: str

    def divide(self, batch: Batch) -> Iterable[Batch]:
        """Splits a batch into those that can each be one request."""

    def encode(self, batch: Batch, labels: dict[str, str]) -> Request:
        """Makes the request for a batch. `labels` are the user's own, for every sample."""

    def complaint(self, body: bytes) -> tuple[int, str]:
        """Reads the body of a success. Gives how many profiles were rejected, and any message."""


def load(name: str) -> Format:
    return cast(Format, import_module(f"perfmapd.push.{name}"))
