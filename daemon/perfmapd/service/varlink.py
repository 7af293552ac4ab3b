"""The varlink protocol: calls are JSON ended by a NUL, checked against the interface's text."""

import json
import re
import socket
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from perfmapd.errors import PerfmapdError, UsageError

Parameters = dict[str, Any]

LONGEST_CALL = 1 << 20
DEEPEST_CALL = 8
IDLE_SECONDS = 30.0  # for the whole of the next call to arrive
_MAX_BRACKETS = 256
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_SERVICE = "org.varlink.service"
_SERVICE_TEXT = """\
interface org.varlink.service

method GetInfo() -> (
  vendor: string, product: string, version: string, url: string, interfaces: []string
)
method GetInterfaceDescription(interface: string) -> (description: string)

error InterfaceNotFound (interface: string)
error MethodNotFound (method: string)
error MethodNotImplemented (method: string)
error InvalidParameter (parameter: string)
error ExpectedMore ()
"""


class VarlinkError(Exception):
    """An error reply."""

    def __init__(self, name: str, **parameters: object) -> None:
        self.reply = {
            "error": name if "." in name else f"{_SERVICE}.{name}",
            "parameters": parameters,
        }


class RefusedError(VarlinkError):
    """An error reply that also ends the connection."""

    def __init__(self, limit: str, message: str) -> None:
        super().__init__("io.perfmapd.Refused", limit=limit, message=message)


class Call(NamedTuple):
    """A method call that has been checked against the interface."""

    method: str  # its short name
    parameters: Parameters
    more: bool


@contextmanager
def typed_errors() -> Iterator[None]:
    """Turns a PerfmapdError into the error reply of its kind."""
    try:
        yield
    except PerfmapdError as error:
        name = "BadRequest" if isinstance(error, UsageError) else "Failed"
        raise VarlinkError(f"io.perfmapd.{name}", message=str(error)) from None


def encode(reply: Parameters) -> bytes:
    """Encodes a message as JSON and a NUL, with any bytes in base64."""
    return json.dumps(reply, default=lambda data: b64encode(data).decode()).encode() + b"\0"


def replies(answers: Iterator[Parameters | None]) -> Iterator[Parameters | None]:
    """Wraps answers as replies, and marks all but the last with `continues`.

    `answers` yields None before it waits, which promises another answer, so the one that is being
    held back can be sent.
    """
    held = None  # until it is known whether another follows
    try:
        for parameters in answers:
            if held is not None:
                yield {"parameters": held, "continues": True}
            elif parameters is None:
                yield None
            held = parameters
    except VarlinkError as error:
        yield error.reply
    else:
        yield {"parameters": held}


def messages(connection: socket.socket) -> Iterator[bytes]:
    """Yields each message until the peer leaves or falls silent. Raises RefusedError."""
    received = bytearray()
    while True:
        deadline, end = time.monotonic() + IDLE_SECONDS, received.find(0)
        while end < 0 and len(received) <= LONGEST_CALL:
            connection.settimeout(max(deadline - time.monotonic(), 1e-6))
            try:
                if not (chunk := connection.recv(1 << 16)):
                    return
            except TimeoutError:
                if not received:
                    return
                text = f"a call must arrive within {IDLE_SECONDS:g} s.\nEnd it with a NUL."
                raise RefusedError("idle", text) from None
            received += chunk
            end = received.find(0, len(received) - len(chunk))
        if not 0 <= end <= LONGEST_CALL:
            raise RefusedError("size", "a call may be up to 1 MiB long.\nAsk about less at a time.")
        yield bytes(received[:end])
        del received[: end + 1]


def _check_nesting(message: bytes) -> None:
    """Refuses a message with many lists or deep ones, which are slow to parse, or fail to."""
    plain = message.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = b"".join(plain.split(b'"')[::2]).translate(None, _NOT_BRACKETS)
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if len(brackets) > _MAX_BRACKETS or max(depths, default=0) > DEEPEST_CALL:
        raise RefusedError(
            "nesting",
            f"a call may nest {DEEPEST_CALL} deep, with {_MAX_BRACKETS // 2} lists and objects.\n"
            "No method needs more.",
        )


def parse(message: bytes) -> Parameters | None:
    """Decodes a message, or returns None if it is not varlink. Raises RefusedError."""
    _check_nesting(message)
    try:
        call = json.loads(message.decode(errors="surrogatepass"))
    except ValueError:
        return None
    return call if isinstance(call, dict) and isinstance(call.get("method"), str) else None


def _fits(value: object, kind: str) -> bool:
    if kind.startswith("?"):
        return value is None or _fits(value, kind[1:])
    if kind.startswith("[]"):
        return isinstance(value, list) and all(_fits(item, kind[2:]) for item in value)
    if kind == "bool":
        return isinstance(value, bool)
    if kind == "int":
        return type(value) is int and abs(value) < 2**63
    return isinstance(value, str)


class Service:
    """Checks calls against an interface, and answers those of org.varlink.service."""

    def __init__(self, text: str, info: Callable[[], Parameters]) -> None:
        self._info = info
        self._texts: dict[str, str] = {}
        self._signatures: dict[str, dict[str, str]] = {}
        for source in (_SERVICE_TEXT, text):
            (interface,) = re.findall(r"^interface (\S+)", source, re.MULTILINE)
            self._texts[interface] = source
            for name, fields in re.findall(r"^method (\w+)\(([^)]*)\)", source, re.MULTILINE):
                self._signatures[f"{interface}.{name}"] = dict(
                    re.findall(r"(\w+): ([^,\s]+)", fields)
                )

    def check(self, call: Parameters) -> Call | Parameters:
        """Checks a call against its method's signature. Raises VarlinkError.

        For a method of org.varlink.service it gives the answer, in place of the call.
        """
        interface, _, method = call["method"].rpartition(".")
        if interface not in self._texts:
            raise VarlinkError("InterfaceNotFound", interface=interface)
        if (signature := self._signatures.get(call["method"])) is None:
            raise VarlinkError("MethodNotFound", method=method)
        parameters = call.get("parameters") or {}
        if not isinstance(parameters, dict):
            raise VarlinkError("InvalidParameter", parameter="parameters")
        for name in (*parameters, *signature):
            if name not in signature or not _fits(parameters.get(name), signature[name]):
                raise VarlinkError("InvalidParameter", parameter=name)
        if interface != _SERVICE:
            return Call(method, parameters, bool(call.get("more")))
        if method == "GetInfo":
            return self._info() | {"interfaces": list(self._texts)}
        if (text := self._texts.get(parameters["interface"])) is None:
            raise VarlinkError("InterfaceNotFound", interface=parameters["interface"])
        return {"description": text}


def _info() -> Parameters:
    from importlib.metadata import version  # slow to import, and seldom needed

    return {"vendor": "perfmapd", "product": "perfmapd", "version": version("perfmapd"), "url": ""}


@cache
def interface() -> Service:
    """Gives io.perfmapd."""
    return Service(Path(__file__).with_name("io.perfmapd.varlink").read_text(), _info)
