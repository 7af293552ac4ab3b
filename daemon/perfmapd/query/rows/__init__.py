"""The rows of every answer, as `perfmapctl --json` prints them and `Client` returns them.

Each file has the rows of one subject, and the `Method` that gives each. docs/commands.md says what
the fields mean, and service/io.perfmapd.varlink declares the same for the socket. Addresses are hex
strings. The package imports only `typing`, so that a client starts fast.
"""

from typing import Generic, TypeVar

Row = TypeVar("Row")


class Method(str, Generic[Row]):
    """The name of a socket method, with the type of its rows."""
