"""Where perfmapd's log goes: to the journal with its fields, or to stderr as text or JSON."""

import json
import os
import socket
import sys
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NoReturn

from perfmapd.cli import shell
from perfmapd.escapes import printable

PROGRAM = "perfmapd"
_JOURNAL = "/run/systemd/journal/socket"
_PRIORITIES = {"error": 3, "warning": 4, "info": 6, "debug": 7}

Fields = dict[str, str]


def _as_text(level: str, message: str, fields: Fields) -> None:
    details = "".join(f"\n  {key}: {value}" for key, value in fields.items())
    shell.say(PROGRAM, ("" if level == "info" else f"{level}: ") + message + details)


def _as_json(level: str, message: str, fields: Fields) -> None:
    stamp = datetime.now(UTC).isoformat(timespec="milliseconds")
    line = json.dumps({"timestamp": stamp, "level": level, "message": message, **fields})
    with suppress(OSError):
        print(line + "\n", end="", file=sys.stderr, flush=True)


def _to_journal(level: str, message: str, fields: Fields) -> None:
    entry = {"MESSAGE": message, "PRIORITY": str(_PRIORITIES[level]), "SYSLOG_IDENTIFIER": PROGRAM}
    entry |= {f"PERFMAPD_{key.upper()}": value for key, value in fields.items()}
    datagram = b""
    for key, text in entry.items():
        value = text.encode(errors="backslashreplace")
        if b"\n" in value:
            datagram += b"%s\n%s%s\n" % (key.encode(), len(value).to_bytes(8, "little"), value)
        else:
            datagram += b"%s=%s\n" % (key.encode(), value)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.settimeout(1)
            channel.sendto(datagram, _JOURNAL)
    except OSError:
        _as_json(level, message, fields)


def _is_stderr_the_journal() -> bool:
    """Compares stderr with JOURNAL_STREAM, which a terminal may have inherited from a service."""
    found = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{found.st_dev}:{found.st_ino}"


def is_plain(log_format: str) -> bool:
    return log_format == "text" or (log_format == "auto" and not _is_stderr_the_journal())


def configure(log_format: str) -> None:
    """Sends structlog's events where the format says. recorder/settings.py sets the level."""
    import structlog

    write: Callable[[str, str, Fields], None] = _as_json if log_format == "json" else _to_journal
    write = _as_text if is_plain(log_format) else write

    def emit(_: Any, level: str, event: MutableMapping[str, Any]) -> NoReturn:
        message = printable(event.pop("event"))
        fields = {key: str(value) for key, value in event.items()}
        write(level if level in _PRIORITIES else "error", message, fields)
        raise structlog.DropEvent

    structlog.configure(processors=[structlog.processors.format_exc_info, emit])


def tell_failure(message: str) -> None:
    import structlog

    structlog.get_logger().error(message.replace("\n", " "))
