"""The varlink protocol: calls are JSON ended by a NUL, checked against the interface's text."""

import json
import re
import socket
from collections.abc import Callable, Iterator
from typing import Any

Parameters = dict[str, Any]
# Takes a method's short name, its parameters, and whether it may reply more than once.
# Before it waits it yields None, which promises another reply.
Handler = Callable[[str, Parameters, bool], Iterator[Parameters | None]]

LONGEST_CALL = 1 << 20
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
    def __init__(self, name: str, **parameters: object) -> None:
        self.reply = {
            "error": name if "." in name else f"{_SERVICE}.{name}",
            "parameters": parameters,
        }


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

    def serve(self, connection: socket.socket, handler: Handler) -> None:
        """Until the peer leaves, or sends what is not varlink."""
        received = b""
        while len(received) <= LONGEST_CALL and (chunk := connection.recv(1 << 16)):
            *messages, received = (received + chunk).split(b"\0")
            for message in messages:
                try:
                    call = json.loads(message)
                except (ValueError, RecursionError):
                    return
                if not isinstance(call, dict) or not isinstance(call.get("method"), str):
                    return
                for reply in () if call.get("oneway") else self._replies(call, handler):
                    # Sending nothing still fails if the peer has left.
                    text = json.dumps(reply).encode() + b"\0" if reply else b""
                    connection.sendall(text, socket.MSG_NOSIGNAL)

    def _replies(self, call: Parameters, handler: Handler) -> Iterator[Parameters | None]:
        held = None  # until it is known whether another follows
        try:
            for parameters in self._answer(call, handler):
                if held is not None:
                    yield {"parameters": held, "continues": True}
                elif parameters is None:
                    yield None
                held = parameters
        except VarlinkError as error:
            yield error.reply
        else:
            yield {"parameters": held}

    def _answer(self, call: Parameters, handler: Handler) -> Iterator[Parameters | None]:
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
            yield from handler(method, parameters, bool(call.get("more")))
        elif method == "GetInfo":
            yield self._info() | {"interfaces": list(self._texts)}
        elif (text := self._texts.get(parameters["interface"])) is None:
            raise VarlinkError("InterfaceNotFound", interface=parameters["interface"])
        else:
            yield {"description": text}
