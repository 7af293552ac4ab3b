"""The arguments that several of perfmapctl's commands take."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from perfmapd.errors import UsageError
from perfmapd.model.frames import kinds_named
from perfmapd.model.units import WALL
from perfmapd.times import parse_duration, parse_time

TIME_FLAGS = ("--at", "--since", "--until")


def pid(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and 0 < int(text[:12]) < 2**31):
        raise ArgumentTypeError(f"{text!r} is not a pid")
    return int(text)


def pids(text: str) -> list[int]:
    return [pid(part) for part in text.split(",")]


def count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 19):
        raise ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def duration(text: str) -> int:
    try:
        if ns := parse_duration(text):
            return ns
    except ValueError as error:
        raise ArgumentTypeError(f"{text!r} is not a duration: {error}") from None
    raise ArgumentTypeError("it must be longer than 0")


def _time(text: str) -> str:
    parse_time(text)
    return text


def _cgroup(text: str) -> str:
    from perfmapd.kernel import cgroup  # it loads the C, which a live query does not need

    return cgroup.name_of(Path(text)) or text


def _kinds(text: str) -> list[str]:
    return sorted(map(str, kinds_named(text.split(","))))


def add_moment(parser: ArgumentParser) -> None:
    parser.add_argument("pid", type=pid, metavar="PID")
    add_at(parser.add_argument, "default: now, or its last moment")


def add_at(add: Callable[..., object], help: str) -> None:
    add("--at", type=_time, metavar="TIME", help=help)


def add_filters(parser: ArgumentParser, by_event: bool = True) -> None:
    add = parser.add_argument_group("filters").add_argument
    add("--pid", type=pids, action="extend", help="only this process (repeatable)")
    add("--comm", metavar="NAME", help="only processes or threads of this name")
    add("--cgroup", type=_cgroup, metavar="PATH", help="only this cgroup and those below it")
    add("--unit", metavar="NAME", help="only this systemd unit, such as nginx or user.slice")
    add("--container", metavar="ID", help="only this container; the start of an id will do")
    if by_event:
        events = "only this event; or off-cpu, wall, live-bytes or mapped-bytes"
        add("--event", metavar="NAME", help=events)
    add_window(add)


def add_frames(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--frames",
        type=_kinds,
        action="extend",
        metavar="KIND[,KIND]",
        help="keep only these kinds of frame: kernel, native, jit, python or java",
    )


def add_stack_filters(parser: ArgumentParser, by_event: bool = True) -> None:
    """Adds the filters of a command that reads samples with their stacks."""
    add = parser.add_argument
    add_frames(parser)
    add("--tid", type=pids, action="extend", help="only this thread (repeatable)")
    add("--under", metavar="FUNCTION", help="only stacks that have this function")
    if by_event:
        wall = "running and waiting, added up for each thread; the same as --event wall"
        add("--wall", action="store_true", help=wall)
    add(
        "--state",
        type=lambda text: text.split(","),
        action="extend",
        metavar="STATE[,STATE]",
        help="of waits: only sleeping, disk, runnable or running",
    )
    add("--idle-threads", action="store_true", help="of waits: keep threads that slept throughout")
    add_filters(parser, by_event)


def add_object(parser: ArgumentParser) -> None:
    parser.add_argument("--object", metavar="ID", help="only the object with this object_id")


def add_lines(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--lines", action="store_true", help="add source files, lines and inlined functions"
    )


def add_inline(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--inline", action="store_true", help="count each inlined function as a frame of its own"
    )


def add_since(add: Callable[..., object], help: str) -> None:
    add("--since", type=_time, metavar="TIME", help=help)


def add_window(add: Callable[..., object]) -> None:
    add_since(add, "-5m, 14:05, an ISO 8601 stamp or mono:NS")
    add("--until", type=_time, metavar="TIME")


def filters(arguments: Namespace) -> dict[str, Any]:
    """Gives a query's parameters for the flags of `add_filters`."""
    names = ("comm", "cgroup", "unit", "container", "event", "since", "until")
    return {"pids": arguments.pid} | {name: getattr(arguments, name, None) for name in names}


def stack_filters(arguments: Namespace) -> dict[str, Any]:
    """Gives a query's parameters for the flags of `add_stack_filters`."""
    chosen = filters(arguments)
    if getattr(arguments, "wall", False):
        if chosen["event"] not in (None, WALL):
            raise UsageError("--wall and --event exclude each other.\nKeep one.")
        chosen["event"] = WALL
    of_waits = {"states": arguments.state, "idle_threads": arguments.idle_threads or None}
    of_stacks = {"tids": arguments.tid, "frames": arguments.frames, "under": arguments.under}
    return chosen | of_waits | of_stacks


def tree_view(arguments: Namespace) -> dict[str, Any]:
    """Gives a query's parameters for the flags of `add_stack_filters` and `add_inline`."""
    return stack_filters(arguments) | {"inline": arguments.inline or None}
